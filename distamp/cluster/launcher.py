"""What the launcher says about the job, read from the environment before anything is joined."""

import os
from typing import NamedTuple

from distamp.errors import DistampError

# Innermost launcher first: mpirun inside a Slurm job sees both sets.
_VARIABLES = (
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"),
)


class Task(NamedTuple):
    rank: int
    size: int
    variable: str  # the one that gave the size
    is_on_one_host: bool


def launched_as() -> Task:
    for rank, size, size_on_host in _VARIABLES:
        if rank in os.environ and size in os.environ:
            is_on_one_host = os.environ.get(size_on_host) == os.environ[size]
            return Task(int(os.environ[rank]), int(os.environ[size]), size, is_on_one_host)
    # This process is alone, unless a launcher that is not listed above has started it through PMIx.
    return Task(0, 1, "", is_on_one_host="PMIX_RANK" not in os.environ)


def uses_gloo() -> bool:
    return os.environ.get("HOROVOD_CONTROLLER", "").lower() == "gloo"


def is_elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def require_size(joined: int) -> None:
    """Refuses a launch whose tasks did not find each other, and would each train alone."""
    task = launched_as()
    if task.variable and task.size != joined:
        fix = (
            "start it with launch/slurm.sbatch, `srun --mpi=pmix` or horovodrun, or ask Slurm for one task"
            if task.variable.startswith("SLURM")
            else "use the launcher of the MPI that Horovod was built with, or run `distamp setup` again"
        )
        raise DistampError(f"the launcher has {task.size} tasks ({task.variable}), but Horovod joined {joined}; {fix}")
