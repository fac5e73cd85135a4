"""Whether the installed TensorFlow, Keras and Horovod are the ones that distamp's patches were written for.

It reads only the packages' metadata, so it is quick and works on a node that has no compiler.
"""

import hashlib
from collections.abc import Collection
from importlib import metadata

from packaging.requirements import Requirement

from distamp.errors import DistampError
from distamp.internals import horovod_edits


def require_supported() -> None:
    if problems := [*package_problems(only=("tensorflow", "keras")), *horovod_problems()]:
        raise DistampError(problems[0])


def installed(package: str) -> str:
    """Its version, or an empty string."""
    return next((found.version for found in metadata.distributions(name=package)), "")


def package_problems(only: Collection[str] | None = None) -> list[str]:
    """One for each dependency that is outside the bounds that distamp declares."""
    if not installed("distamp"):
        return ["distamp is not installed in this environment; run `make setup`, or `pip install .` in its clone"]
    problems = []
    for needed in map(Requirement, metadata.requires("distamp") or []):
        if needed.marker or (only is not None and needed.name not in only):
            continue
        found = installed(needed.name)
        if not (found and needed.specifier.contains(found, prereleases=True)):
            problems.append(f"{needed.name} is {found or 'missing'}; run `pip install '{needed}'`")
    return problems


def horovod_problems() -> list[str]:
    found = installed("horovod")
    if not found:
        return ["Horovod is not installed in this environment; run `distamp setup`"]
    if _source_digest() not in found:
        return [f"Horovod {found} was not built for this distamp and this TensorFlow; run `distamp setup`"]
    return []


def build_label(mpi_folder: str, *, cuda: bool) -> str:
    """Names all that a build depends on. It is kept in Horovod's version, to tell a stale build."""
    return f"{'cuda' if cuda else 'cpu'}.{_source_digest()}.{_digest(mpi_folder)}"


def is_cuda_build() -> bool:
    return "+cuda." in installed("horovod")


def _source_digest() -> str:
    return _digest((horovod_edits.SHA256, horovod_edits.EDITS, installed("tensorflow")))


def _digest(inputs: object) -> str:
    # The letter stops pip from reading a digest of digits as a number and dropping its leading zeros.
    return f"h{hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]}"
