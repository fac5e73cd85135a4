"""The examples that one rank trains on in one update."""

import threading
from typing import Any, NamedTuple


class Batch(NamedTuple):
    """`inputs`, `targets` and `weights` are tensors, or dicts or tuples of them. Each has a row for each example."""

    inputs: Any
    targets: Any
    weights: Any = None  # of each example, token or pixel; 0 for padding
    indices: Any = None  # of the examples in their source
    draws: Any = None  # random numbers for `augment`
    partner_share: Any = None  # after mixup or cutmix: how much of each example is its neighbour


class _Current(threading.local):
    batch: Batch | None = None


# The batch whose loss is being computed, from which means take their weights unless they are given others.
current = _Current()
