"""For programs that keep their own `model.fit` or loop."""

import importlib
from typing import TYPE_CHECKING

from distamp.cluster import launch

if TYPE_CHECKING:
    from distamp.cluster.collectives import Cluster


def init() -> "Cluster":
    """Joins the job, pins this rank's GPU, and makes an exception on one rank end all of them."""
    cluster = launch.init()
    importlib.import_module("distamp.library.fit")  # which a model needs that is loaded with its optimizer
    return cluster
