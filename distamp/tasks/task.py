"""Turns a task's values into means over the global batch, for any structure of outputs and weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from distamp import batch
from distamp.data.augment import partners
from distamp.errors import DistampError
from distamp.internals.graphs import with_autograph
from distamp.internals.randomness import Stream
from distamp.step.means import Weighted, aligned, mean_of
from distamp.structure import leaves, like, map_leaves, named_leaves

_ODD_SIZE = 7919  # for a batch in a trial trace, where no other axis will have this length


class Head(NamedTuple):
    name: str
    outputs: Any
    targets: Any
    weights: Any


class Task:
    """Wraps an object with `loss(outputs, targets)` and `metrics(outputs, targets)`, which give values by example.

    That may also have `weights(targets)` for all of them, `loss_weights(targets)` for the loss alone, and
    `summarize(means)`. With `takes_one_head`, it is called for each output of a model with several.
    """

    def __init__(self, definition: Any) -> None:
        self.definition = definition
        self._loss = with_autograph(definition.loss)
        self._metrics = with_autograph(definition.metrics) if hasattr(definition, "metrics") else lambda *_: {}
        self._is_crossed: dict[str, bool] = {}

    def loss(self, outputs: Any, targets: Any, weights: Any = None) -> tf.Tensor:
        """The mean over the global batch, by `weights` or else the batch's, summed over the heads."""
        share = batch.current.batch.partner_share if batch.current.batch else None
        heads = list(self.heads(outputs, targets, weights))
        shares = dict(named_leaves(share))
        terms: list[tf.Tensor] = []
        for head in heads:
            own = self._losses(head)
            if (amount := shares.get(head.name, leaves(share)[0] if len(heads) == 1 else None)) is not None:
                swapped = map_leaves(lambda each: None if each is None else partners(each), head[2:])
                other = self._losses(Head(*head[:2], *swapped))
                own = [_blended(*pair, amount) for pair in zip(own, other, strict=True)]
            terms += map(mean_of, own)
        return tf.add_n(terms)

    def metrics(self, outputs: Any, targets: Any, weights: Any = None) -> dict[str, Weighted]:
        """For a loss function to log. Tables, such as a confusion matrix, are left to evaluation."""
        scores = self.scores(outputs, targets, weights)
        return {name: each[0] for name, (each, is_table) in scores.items() if name != "loss" and not is_table}

    def scores(self, outputs: Any, targets: Any, weights: Any = None) -> dict[str, tuple[list[Weighted], bool]]:
        """By name, the terms whose means add up to it, and whether it has a table for each example, not a number."""
        losses: list[Weighted] = []
        scores = {}
        for head in self.heads(outputs, targets, weights):
            head = self._aligned(head)
            metrics = dict(self._metrics(head.outputs, head.targets))
            losses += self._losses(head, metrics.pop("loss", None))
            for name, values in metrics.items():
                is_table = self._is_table(name, values, head)
                weighted = Weighted(values, self.weights_of(head, name))
                scores[f"{head.name}/{name}" if head.name else name] = [weighted], is_table
        return {"loss": (losses, False), **scores}

    def summarize(self, means: dict[str, Any]) -> dict[str, Any]:
        return self.definition.summarize(means) if hasattr(self.definition, "summarize") else {}

    def heads(self, outputs: Any, targets: Any, weights: Any = None, *, apart: bool = False) -> Iterator[Head]:
        if weights is None and batch.current.batch:
            weights = batch.current.batch.weights
        outputs = tf.nest.map_structure(lambda x: tf.cast(x, tf.float32) if x.dtype.is_floating else x, outputs)
        if not (apart or getattr(self.definition, "takes_one_head", False)):
            yield Head("", outputs, targets, weights)
            return
        found = dict(named_leaves(tuple(outputs) if isinstance(outputs, list) else outputs))
        given = dict(named_leaves(like(targets, weights)))
        for name, target in named_leaves(targets):
            if name not in found and not len(found) == len(leaves(targets)) == 1:
                raise DistampError(
                    f"task: the model's outputs {list(found)} have none for the targets {name or 'of the data'}"
                )
            yield Head(name, found[name] if name in found else leaves(found)[0], target, given.get(name))

    def weights_of(self, head: Head, name: str, *, for_loss: bool = False) -> tf.Tensor | None:
        """The batch's weights times the task's own. Of weights by head, a value gets those that it is named after."""
        kinds = ("weights", "loss_weights") if for_loss else ("weights",)
        own = [getattr(self.definition, kind)(head.targets) for kind in kinds if hasattr(self.definition, kind)]
        product = None
        for weights in (head.weights, *own):
            if isinstance(weights, dict | tuple):
                named = [
                    w for key, w in named_leaves(weights) if name == key or name.startswith((f"{key}/", f"{key}_"))
                ]
                if not named:
                    raise DistampError(
                        f"task: there are weights for each of {[key for key, _ in named_leaves(weights)]}, but "
                        f"{name or 'the loss'} is named after none; return the losses by head, "
                        "and start a metric's name with its head's"
                    )
                weights = named[0]
            product = times(product, weights)
        return product

    def _losses(self, head: Head, values: Any = None) -> list[Weighted]:
        head = self._aligned(head)
        values = self._loss(head.outputs, head.targets) if values is None else values
        terms = [Weighted(each, self.weights_of(head, name, for_loss=True)) for name, each in named_leaves(values)]
        if any(not term.values.shape.rank and term.weights is not None for term in terms):
            raise DistampError("task.name: the loss should have a value for each example, not their mean")
        return terms

    def _aligned(self, head: Head) -> Head:
        """Targets of shape (N,) get the axis of outputs of shape (N, 1), if the task would pair each with each."""
        if getattr(self.definition, "takes_one_head", False):  # the built-in ones see to that themselves
            return head
        try:
            targets = map_leaves(
                _with_the_shape_of,
                head.targets,
                tuple(head.outputs) if isinstance(head.outputs, list) else head.outputs,
            )
        except KeyError, TypeError, ValueError, AttributeError:  # the two have different structures
            return head
        if all(a is b for a, b in zip(leaves(targets), leaves(head.targets), strict=True)):
            return head
        key = repr([each.shape[1:] for each in tf.nest.flatten(head[1:3])])
        if key not in self._is_crossed:
            graph = _trial(lambda *pair: (self._loss(*pair), self._metrics(*pair)), head)
            shapes = [tensor.shape for op in graph.get_operations() for tensor in op.outputs] if graph else []
            ranks = max(each.shape.rank for each in tf.nest.flatten(head[1:3]))
            self._is_crossed[key] = any(shape.rank and list(shape).count(_ODD_SIZE) > 1 for shape in shapes) or (
                not graph and ranks > 2
            )
        return head._replace(targets=targets) if self._is_crossed[key] else head

    def _is_table(self, name: str, values: tf.Tensor, head: Head) -> bool:
        examples = tf.nest.flatten(head.outputs)[0].shape[:1]
        is_by_example = values.shape.rank and values.shape[:1].is_compatible_with(examples)
        if is_by_example and values.shape.rank > 1 and values.shape[0] == values.shape[1]:  # which may be chance
            graph = _trial(lambda *pair: self._metrics(*pair)[name], head)
            is_by_example = not graph or graph.outputs[0].shape[0] in (None, _ODD_SIZE)
        if not is_by_example:
            raise DistampError(f"task.name: {name} should have a value for each example, not shape {values.shape}")
        shapes = [each.shape for each in tf.nest.flatten(head[1:3])]
        return values.shape.rank > 2 and not any(
            shape[: values.shape.rank].is_compatible_with(values.shape) for shape in shapes
        )


def as_task(task: Any) -> Task:
    return task if isinstance(task, Task) else Task(task)


def times(one: tf.Tensor | None, other: tf.Tensor | None) -> tf.Tensor | None:
    """Two sets of weights in one."""
    if one is None or other is None:
        return other if one is None else one
    fewer, more = sorted((one, other), key=lambda weights: weights.shape.rank)
    return aligned(fewer, more) * tf.cast(more, tf.float32)


def _blended(own: Weighted, other: Weighted, share: tf.Tensor) -> Weighted:
    """The loss of an example that is in part its partner."""
    share = aligned(share, own.values)
    if own.weights is None:
        return Weighted(own.values + share * (other.values - own.values))
    weights = [aligned(own.weights, own.values) * (1 - share), aligned(other.weights, own.values) * share]
    return Weighted(tf.stack([own.values, other.values], -1), tf.stack(weights, -1))


def _with_the_shape_of(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    if outputs.shape.rank == targets.shape.rank + 1 and outputs.shape[-1] == 1:
        return targets[..., None]
    if targets.shape.rank == outputs.shape.rank + 1 and targets.shape[-1] == 1:
        return targets[..., 0]
    return targets


def _trial(function: Callable[..., Any], head: Head) -> tf.Graph | None:
    """Its trace for a batch whose size is like no other axis, if it can be traced so."""
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec([_ODD_SIZE, *x.shape[1:]], x.dtype), head[1:3])
    with tf.init_scope(), Stream(0, int), contextlib.suppress(Exception):
        return tf.function(function, autograph=False).get_concrete_function(*specs).graph
    return None
