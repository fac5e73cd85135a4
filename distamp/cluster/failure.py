"""Makes an exception on any rank end the whole job, with its cause printed once."""

import os
import re
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import NoReturn

from distamp.cluster.launcher import launched_as
from distamp.errors import DistampError

_LONGEST_WAIT = 8  # seconds
_PEER_HAS_LEFT = "Horovod has been shut down"


class _Memory:
    advice = "use a smaller batch or model"


def advise_on_memory(advice: str) -> None:
    """What to say if the memory runs out from here on."""
    _Memory.advice = advice


def end_job_on_error() -> None:
    sys.excepthook = _report


def abort() -> NoReturn:
    """Ends every rank. A plain exit would wait, in MPI's shutdown, for ranks that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        mpi.COMM_WORLD.Abort(1)
    os._exit(1)


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    task = launched_as()
    if isinstance(error, DistampError):
        report = f"error: {error}\n"
    elif _PEER_HAS_LEFT in str(error):
        report = "error: another rank has exited, while this one still needs it; all must take the same steps\n"
    elif kind.__name__ == "ResourceExhaustedError" and re.search(r"OOM|[Oo]ut of memory|allocate mem", str(error)):
        report = f"error: the device has run out of memory; {_Memory.advice}\n"
    elif kind.__name__ == "UnimplementedError" and (cause := re.search(r".*eterministic XLA.*", str(error))):
        report = f"error: {cause[0].strip(' .')}; turn XLA off with train.xla=false or jit_compile=False\n"
    else:
        report = "".join(traceback.format_exception(kind, error, trace))
    if task.rank > 0:
        # Most errors strike all ranks. The lowest of them reports, and ends the others while they wait.
        time.sleep(min(2 + task.rank, _LONGEST_WAIT))
    if task.size > 1:
        report = f"rank {task.rank} on {socket.gethostname()} failed:\n{report}"
    sys.stderr.write(report)
    if task.size > 1:
        abort()
