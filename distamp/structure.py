"""Arrays in dicts and tuples. As in tf.data, a list is no structure but an array's values."""

from collections.abc import Callable, Iterator
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """The other trees have the same structure, or more of it."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, value, *(other[key] for other in others)) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *values) for values in zip(tree, *others, strict=True))
    return function(tree, *others)


def named_leaves(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each with its keys joined by a slash, in the order of `tf.nest`. A lone array has no name."""
    if not isinstance(tree, dict | tuple):
        yield "/".join(path), tree
        return
    for key in sorted(tree) if isinstance(tree, dict) else range(len(tree)):
        yield from named_leaves(tree[key], (*path, str(key)))


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(tree)]


def like(tree: Any, value: Any) -> Any:
    """`value` if it has a structure of its own, and otherwise `value` in the place of each leaf of `tree`."""
    return value if isinstance(value, dict | tuple) else map_leaves(lambda _: value, tree)
