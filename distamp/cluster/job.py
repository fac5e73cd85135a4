"""Runs a training function under a watchdog, and again whenever an elastic job's workers change."""

import contextlib
import faulthandler
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distamp.cluster import launcher
from distamp.cluster.interruptions import Interruptions
from distamp.cluster.launch import init, rejoin
from distamp.config.durations import Duration

if TYPE_CHECKING:
    from distamp.cluster.collectives import Cluster
    from distamp.cluster.watchdog import Watchdog

JOIN_SECONDS = 600  # at least; hundreds of ranks import TensorFlow slowly from a shared file system


class WorkersChanged(Exception):
    """Raised on all ranks at one step, to start again with the new ones."""


@dataclass(eq=False)  # Horovod keeps its listeners in a set
class Job:
    interruptions: Interruptions
    cluster: "Cluster"
    watchdog: "Watchdog"
    # All that outlives a change of workers.
    memory: dict[str, Any]
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # until the training function ends
    hosts_have_changed: bool = False

    def on_hosts_updated(self, *_: object) -> None:
        """Horovod's elastic driver calls this on rank 0."""
        self.hosts_have_changed = True


def supervise(train: Callable[[Job], None], timeout: Duration, interruptions: Interruptions) -> None:
    seconds = timeout.seconds or 0
    memory: dict[str, Any] = {}
    join: Callable[[], Cluster] = init
    while True:
        with deadline(max(seconds, JOIN_SECONDS)):
            cluster = join()
        if join is rejoin and cluster.rank == 0:
            print(f"the workers have changed; going on with {cluster.size}", flush=True)
        from distamp.cluster.watchdog import Watchdog  # only now, as it loads TensorFlow

        # Until here there was nothing to save, and these two ended the process at once.
        interruptions.catch(signal.SIGTERM, signal.SIGINT)
        try:
            job = Job(interruptions, cluster, Watchdog(cluster, seconds), memory)
            with job.held, _told_of_host_changes(job), job.watchdog:
                return train(job)
        except Exception as error:
            if not (launcher.is_elastic() and (isinstance(error, WorkersChanged) or _means_a_lost_worker(error))):
                raise
        join = rejoin


def _means_a_lost_worker(error: Exception) -> bool:
    # Horovod has no error type of its own in TensorFlow.
    return type(error).__name__ == "UnknownError" and any(word in str(error) for word in ("Horovod", "gloo"))


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Prints the stacks and exits, even if MPI holds Python's lock."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or sys.stderr)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def _told_of_host_changes(job: Job) -> Iterator[None]:
    if not launcher.is_elastic():
        yield
        return
    from horovod.common.elastic import notification_manager

    notification_manager.register_listener(job)
    notification_manager.init()
    try:
        yield
    finally:
        notification_manager.remove_listener(job)
