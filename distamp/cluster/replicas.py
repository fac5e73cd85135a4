"""Makes variables equal on all ranks, and proves that they have stayed so."""

import zlib
from collections.abc import Sequence

import keras
import numpy as np

from distamp.cluster.collectives import Cluster, as_bytes
from distamp.errors import DistampError
from distamp.internals.layers import view_of


def require_same(cluster: Cluster, what: str, value: object, fix: str = "give all ranks the same") -> None:
    """Refuses a job whose ranks disagree about `value`, which they compare by its repr."""
    checksums = cluster.gather(zlib.crc32(repr(value).encode()))
    for rank, checksum in enumerate(checksums):
        if checksum != checksums[0]:
            raise DistampError(f"rank {rank} has another {what} than rank 0; {fix}")


def make_equal(cluster: Cluster, variables: Sequence[keras.Variable]) -> None:
    """Gives every rank the values of rank 0. Only those that differ are sent."""
    if cluster.size == 1:
        return
    require_same(cluster, "model or optimizer", [tuple(variable.shape) for variable in variables])
    for variable, _ in _differing(cluster, variables):
        variable.assign(cluster.broadcast(view_of(variable)))


def require_equal(cluster: Cluster, variables: Sequence[keras.Variable], step: int) -> None:
    if differing := _differing(cluster, variables):
        variable, rank = differing[0]
        raise DistampError(
            f"replicas differ at step {step}: {getattr(variable, 'path', variable.name)} on rank {rank} is not "
            f"that of rank 0 ({len(differing)} of {len(variables)} variables differ); a hook or callback that "
            "changes weights must do the same on every rank, and otherwise suspect that rank's hardware"
        )


def _differing(cluster: Cluster, variables: Sequence[keras.Variable]) -> list[tuple[keras.Variable, int]]:
    """Each variable that is not the same everywhere, with the first rank on which it departs from rank 0."""
    if cluster.size == 1 or not variables:
        return []
    checksums = np.array(cluster.gather([zlib.crc32(as_bytes(view_of(v)).data) for v in variables]))
    departs = checksums != checksums[0]
    return [(variables[i], int(departs[:, i].argmax())) for i in np.flatnonzero(departs.any(axis=0)).tolist()]
