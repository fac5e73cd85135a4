"""Joins the job."""

import functools
import os
from typing import TYPE_CHECKING

from distamp.cluster import hardware, launcher, loopback, native_log
from distamp.cluster.failure import end_job_on_error
from distamp.errors import DistampError
from distamp.internals import versions

if TYPE_CHECKING:
    from distamp.cluster.collectives import Cluster

_DEFAULTS = {
    # distamp packs its own buckets. Horovod's fusion depends on timing, and so would the sums' rounding.
    "HOROVOD_FUSION_THRESHOLD": "0",
    # NCCL moves a GPU's gradients, so MPI needs only shared memory and TCP. Its other transports ignore the choice of
    # interface, and often do not fit the site's drivers.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct",
    # Horovod polls MPI in the background. Spinning there would take the cores from the ranks it waits for.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # No "put": over TCP, its go-ahead waits behind the other rank's whole bucket, and the link runs one way at a time.
    "OMPI_MCA_btl_tcp_flags": "send,inplace,need-ack,need-csum",
    # How long a bucket may wait, in milliseconds, for Horovod to notice it. They are few, so none need gather.
    "HOROVOD_CYCLE_TIME": "0.1",
}


def set_switches(*, autotune: bool, deterministic: bool, timeline: bool) -> None:
    """Call it before `init`, since TensorFlow and Horovod read these once."""
    if timeline:  # only then, since its writer keeps a core of rank 0 busy
        os.environ.setdefault("HOROVOD_TIMELINE", "DYNAMIC")
    if deterministic:
        os.environ["TF_DETERMINISTIC_OPS"] = "1"
    if not autotune:
        os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()


@functools.cache
def init() -> "Cluster":
    """Joins the job, pins this rank's GPU and shares out the cores. Later calls return the same cluster.

    From here on, an exception on one rank ends all of them.
    """
    end_job_on_error()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if not launcher.is_elastic():  # which learns of a lost worker only while it waits for NCCL
        os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")  # the GPU waits for NCCL, and the host goes on
    os.environ["HOROVOD_NUM_NCCL_STREAMS"] = "1"  # the wait for an update's last bucket must cover the earlier ones
    if launcher.launched_as().is_on_one_host and not launcher.uses_gloo():  # Gloo's launcher picks loopback itself
        os.environ.update(loopback.SETTINGS)
    versions.require_supported()
    native_log.import_tensorflow()
    try:
        import horovod.tensorflow as hvd
    except Exception as error:  # TensorFlow has a type of its own for a library that does not load
        raise DistampError(
            f"Horovod does not load ({error}); load the modules that `distamp setup` ran with, "
            "or run `distamp setup --rebuild`"
        ) from None

    from distamp.cluster import devices
    from distamp.cluster.collectives import Cluster, gather

    if not launcher.uses_gloo():
        # Importing it starts MPI, which then outlives Horovod and can abort the job.
        from mpi4py import MPI
    hvd.init()
    if launcher.is_elastic():  # Horovod keeps these up to date for C alone
        os.environ.update(HOROVOD_RANK=str(hvd.rank()), HOROVOD_SIZE=str(hvd.size()))
    launcher.require_size(hvd.size())

    if launcher.uses_gloo():
        sharers = [os.sched_getaffinity(0)] * hvd.local_size()  # Gloo's launcher binds nothing
    else:
        neighbours = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        hardware.bind(hvd.local_rank(), neighbours.allgather(os.sched_getaffinity(0)))
        sharers = neighbours.allgather(os.sched_getaffinity(0))

    # Both come before the first tensor, which fixes TensorFlow's devices and pools.
    asks_nccl = hvd.nccl_built() and hvd.local_size() < hvd.size() and hvd.local_rank() == 0  # once on each host
    mine = devices.choose_hardware(hvd.local_rank(), asks_nccl=asks_nccl)
    threads = devices.share_cores(sharers)
    native_log.drop_onednn_notice()
    ranks = [devices.Hardware(*other) for other in gather(mine)]
    devices.check_hardware(ranks, has_nccl=hvd.nccl_built())
    if hvd.rank() == 0:
        for notice in devices.notices_of(ranks):
            print(notice, flush=True)
    return Cluster(
        rank=hvd.rank(),
        size=hvd.size(),
        local_rank=hvd.local_rank(),
        on_gpu=mine.gpu is not None,
        threads=threads,
        hardware=mine,
        fast_modes=[mode for mode in mine.fast_modes if all(mode in other.fast_modes for other in ranks)],
    )


def rejoin() -> "Cluster":
    """Meets the workers that an elastic job has now."""
    import horovod.tensorflow as hvd
    import keras

    hvd.shutdown()
    keras.backend.clear_session()
    init.cache_clear()
    return init()
