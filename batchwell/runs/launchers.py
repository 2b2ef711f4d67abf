"""How many devices a command takes when its settings do not say."""

import os

from lightning.fabric.plugins.environments.lsf import LSFEnvironment
from lightning.fabric.plugins.environments.mpi import MPIEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment


def launched_devices() -> tuple[int | str, int]:
    """The Trainer's `devices` and `num_nodes`: one device, or one for each process that a launcher has started."""
    if TorchElasticEnvironment.detect():
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return devices, int(os.environ["WORLD_SIZE"]) // devices
    if SLURMEnvironment.detect():
        if "SLURMD_NODENAME" in os.environ and "SLURM_STEP_ID" not in os.environ:
            return 1, 1  # a batch script has the job's variables, but only srun starts its tasks
        num_nodes = int(os.environ.get("SLURM_NNODES", 1))
        return int(os.environ["SLURM_NTASKS"]) // num_nodes, num_nodes
    is_launched = LSFEnvironment.detect() or MPIEnvironment.detect()
    if is_launched or "LOCAL_RANK" in os.environ:
        return "auto", 1
    return 1, 1
