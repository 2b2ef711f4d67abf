"""Answering SIGTERM and SLURM's requeue signal on all ranks together, between two steps.

Lightning's handlers call collectives and save checkpoints wherever the signal finds a rank. These only note it.
"""

import signal
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector


class Signals(_SignalConnector):
    """Sets `received_sigterm`, on which Lightning's loops stop, only once all ranks know of it."""

    _got_sigterm = _got_requeue = False
    _group: Any = None

    def answer(self) -> None:
        """Acts on the signals that any rank has got. Every rank must call it at the same step."""
        sigterm, requeue = self._got_sigterm, self._got_requeue
        if self._has_peers():
            # On the host and in a group of its own, so that it waits for no device.
            self._group = self._group or dist.new_group(backend="gloo")
            flags = torch.tensor([sigterm, requeue], dtype=torch.int32, device="cpu")
            dist.all_reduce(flags, group=self._group)
            sigterm, requeue = map(bool, flags.tolist())
        if requeue:
            super()._slurm_sigusr_handler_fn(signal.SIGUSR1, None)  # type: ignore[arg-type]
            self._got_requeue = False
        if sigterm:
            self.received_sigterm = True
            if isinstance(launcher := self.trainer.strategy.launcher, _SubprocessScriptLauncher):
                launcher.procs.clear()  # its watchdog would kill this rank, if another ended first

    def teardown(self) -> None:
        super().teardown()
        if self._group is not None:
            dist.destroy_process_group(self._group)
        self._group, self._got_sigterm, self._got_requeue = None, False, False

    def _sigterm_notifier_fn(self, signum: Any, frame: FrameType) -> None:
        if self._has_peers():
            self._got_sigterm = True
        else:
            super()._sigterm_notifier_fn(signum, frame)

    def _slurm_sigusr_handler_fn(self, signum: Any, frame: FrameType) -> None:
        self._got_requeue = True

    def _has_peers(self) -> bool:
        return self.trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
