"""Compares the kernel with protobuf on mutated records. `make fuzz` runs this on a build with sanitizers."""

import argparse
import importlib.util
import sys
from itertools import islice

import numpy as np


def load_kernels(path):
    spec = importlib.util.spec_from_file_location("batchwell.kernels.compiled", path)
    sys.modules[spec.name] = compiled = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(compiled)
    return compiled


def fuzz(compiled, seed, count):
    """Every input meets the kernel. Those that it accepts are then compared, many at a time."""
    from batchwell import kernels
    from batchwell.datamodules.youtube8m.tfrecord import frame_record
    from tests.kernels.wire import FEATURES, MAX_FRAMES, compare, mutations

    assert kernels.compiled is compiled
    # So little room that some records overflow it, each in an allocation of its own for the sanitizer to guard.
    rooms = [(np.empty(size, np.uint8), np.empty(1, np.int64)) for size in (4, 24, 8, 8, 6, 16)]
    targets = tuple(
        (key.encode(), form, width, MAX_FRAMES, *room) for (key, form, width), room in zip(FEATURES, rooms, strict=True)
    )
    payloads, num_accepted = mutations(seed), 0
    for done in range(0, count, 1000):
        compiled.use_portable_code(done % 2000 > 0)
        group = islice(payloads, min(1000, count - done))
        accepted = [payload for payload in group if compiled.parse_records((frame_record(payload),), targets)]
        assert not accepted or compare(accepted) == "both"
        num_accepted += len(accepted)
    return num_accepted


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--inputs", type=int, default=10_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    accepted = fuzz(load_kernels(options.library), options.seed, options.inputs)
    sys.stdout.write(f"Of {options.inputs:,} inputs the kernel accepted {accepted:,}, all with protobuf's values.\n")
