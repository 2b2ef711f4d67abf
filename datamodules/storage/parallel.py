"""Running many jobs on all cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import torch

_worker_job: Callable[[int], None]


def run_in_parallel(job: Callable[[int], None], numbers: Sequence[int]) -> Iterator[int]:
    """Calls `job` with each number, and yields the numbers in order as they are done.

    A job leaves its results on disk. One that fails is run again here, so the first error is raised as it would be
    without workers.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    num_workers = min(cores, len(numbers))
    pool: Executor
    # Any other way to start a process would run the user's script again.
    if num_workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        fork = multiprocessing.get_context("fork")
        pool, run = ProcessPoolExecutor(num_workers, fork, _start_worker, (job,)), _run_in_worker
    else:
        pool, run = ThreadPoolExecutor(max(num_workers, 1)), job  # type: ignore[assignment]
    try:
        for number, future in [(number, pool.submit(run, number)) for number in numbers]:
            if future.exception():
                job(number)
            yield number
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(job: Callable[[int], None]) -> None:
    global _worker_job
    _worker_job = job
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_in_worker(number: int) -> None:
    _worker_job(number)


def _exit_with_parent() -> None:
    # An orphan would wait for work forever, and hold the locks that it has inherited.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
