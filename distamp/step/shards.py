"""`optimizer.shard`: each rank keeps the optimizer's state for its shard of the weights, and updates that shard."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from distamp.cluster.collectives import Cluster
from distamp.cluster.devices import HOST
from distamp.errors import DistampError
from distamp.internals import optimizers as stock
from distamp.internals.layers import Variable, name_of

_ALIGNMENT = 64  # elements, so that a piece goes through the same vector instructions as the whole would


class Piece(NamedTuple):
    """Some of a flattened variable's elements."""

    rank: int
    start: int
    size: int


class Place(NamedTuple):
    """Where this rank's part of a slot lies in the whole one."""

    shape: tuple[int, ...]
    start: int


class Shards:
    """While the optimizer is built or applied, this rank's piece of each variable stands in for it. That may be empty.

    So any optimizer makes slots of the piece's size, and has the same list of them as without sharding.
    """

    def __init__(self, cluster: Cluster, optimizer: keras.Optimizer) -> None:
        self._cluster, self._optimizer = cluster, optimizer
        self._loads = [0] * cluster.size
        self._variables: list[keras.Variable] = []
        self._pieces: dict[int, list[Piece]] = {}  # by the id of the variable, in rank order
        self.places: dict[int, Place] = {}  # by the id of the slot

    def build_for(self, variables: Sequence[Variable]) -> stock.Slots:
        """Call it on all ranks. Variables that it already knows stay where they are."""
        self._deal([v for v in variables if stock.can_stand_in_for(v) and id(v) not in self._pieces])
        with self.standing_in():
            slots = stock.build_for(self._optimizer, variables)
        owners = {id(slot): variable for variable in self._variables for slot in slots.get(id(variable), [])}
        state = self._optimizer.variables
        shapes_by_rank = self._cluster.gather([tuple(slot.shape) for slot in state])
        self.places = {}
        for slot, shapes in zip(state, zip(*shapes_by_rank, strict=True), strict=True):
            if id(slot) in owners or any(shape != shapes[0] for shape in shapes):
                sizes = list(map(math.prod, shapes))
                whole = tuple(owners[id(slot)].shape if id(slot) in owners else max(shapes, key=math.prod))
                if sum(sizes) != math.prod(whole):
                    raise DistampError(f"optimizer.shard cannot divide {name_of(slot)} among the ranks; turn it off")
                self.places[id(slot)] = Place(whole, sum(sizes[: self._cluster.rank]))
        return slots

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for variable in self._variables:
                if not self._holds_whole(variable):
                    stack.enter_context(stock.standing_in(variable, self._own_part(variable, variable.value)))
            yield

    def apply(self, gradients: Sequence[tf.Tensor], variables: Sequence[Variable]) -> None:
        """Clips the whole gradients, since a norm needs all of them, and then updates the pieces that stand in."""
        own_gradients, own_variables, parts = [], [], set()
        for gradient, variable in zip(stock.clipped(self._optimizer, gradients, variables), variables, strict=True):
            part = stock.part_for(self._optimizer, variable)
            # An optimizer gets at least an empty piece, so that it counts the update.
            if id(variable) not in self._pieces or self._own(variable).size or id(part) not in parts:
                own_gradients.append(gradient if self._holds_whole(variable) else self._own_part(variable, gradient))
                own_variables.append(variable)
                parts.add(id(part))
        with stock.without_clipping(self._optimizer):
            self._optimizer.apply(own_gradients, own_variables)

    def pack(self, variables: Sequence[Variable]) -> tf.Tensor:
        """This rank's new weights. Call it while the pieces stand in."""
        own = [tf.reshape(v.value, [-1]) for v in variables if id(v) in self._pieces and self._own(v).size]
        # TensorFlow would work out the allgather of an empty tensor ahead of the step, and the others would hang.
        return tf.concat(own, axis=0) if own else tf.cast([self._optimizer.iterations.value], tf.float32)

    def unpack(self, gathered: tf.Tensor, variables: Sequence[Variable]) -> None:
        """Gives the variables what all ranks have packed."""
        order = sorted((p.rank, i, p.size) for i, v in enumerate(variables) for p in self._pieces.get(id(v), []))
        idle = set(range(self._cluster.size)) - {rank for rank, *_ in order}
        order = sorted([*order, *((rank, -1, 1) for rank in idle)])
        parts: dict[int, list[tf.Tensor]] = {}
        for (_, index, _), part in zip(order, tf.split(gathered, [size for *_, size in order]), strict=True):
            parts.setdefault(index, []).append(part)
        parts.pop(-1, None)
        for index, own in parts.items():
            variables[index].value.assign(tf.reshape(tf.concat(own, axis=0), variables[index].shape), read_value=False)

    def gather(self, slot: keras.Variable) -> tf.Tensor:
        """The whole of a slot that has a place. Call it on all ranks."""
        with tf.device(HOST):
            flat = self._cluster.allgather(tf.reshape(slot.value, [-1]), "slot")
            return tf.reshape(flat, self.places[id(slot)].shape)

    def assign(self, slot: keras.Variable, whole: np.ndarray) -> None:
        start = self.places[id(slot)].start
        slot.assign(whole.reshape(-1)[start : start + math.prod(slot.shape)].reshape(slot.shape))

    def _deal(self, variables: Sequence[keras.Variable]) -> None:
        """Variables that must stay whole go to the rank that has least. The others are cut to fill all ranks up."""
        loads, sizes = self._loads, {id(variable): math.prod(variable.shape) for variable in variables}
        for part in {id(part): part for part in (stock.part_for(self._optimizer, v) for v in variables)}.values():
            stock.require_separable(part)
        cut = [v for v in variables if stock.is_elementwise(stock.part_for(self._optimizer, v)) and not v.constraint]
        for key in sorted(sizes.keys() - set(map(id, cut)), key=lambda key: (-sizes[key], list(sizes).index(key))):
            rank = loads.index(min(loads))
            self._pieces[key] = [Piece(rank, 0, sizes[key])]
            loads[rank] += sizes[key]
        level, rank = math.ceil((sum(loads) + sum(sizes[id(variable)] for variable in cut)) / len(loads)), 0
        for key in map(id, cut):
            self._pieces[key], start = [], 0
            while start < sizes[key]:
                while loads[rank] >= level:
                    rank += 1
                size = min(sizes[key] - start, math.ceil((level - loads[rank]) / _ALIGNMENT) * _ALIGNMENT)
                self._pieces[key].append(Piece(rank, start, size))
                loads[rank] += size
                start += size
        self._variables += variables

    def _own(self, variable: Variable) -> Piece:
        rank = self._cluster.rank
        return next((piece for piece in self._pieces[id(variable)] if piece.rank == rank), Piece(rank, 0, 0))

    def _holds_whole(self, variable: Variable) -> bool:
        return id(variable) not in self._pieces or [p.rank for p in self._pieces[id(variable)]] == [self._cluster.rank]

    def _own_part(self, variable: Variable, tensor: tf.Tensor) -> tf.Tensor:
        """It keeps the number of axes, by which optimizers tell a kernel from a bias."""
        _, start, size = self._own(variable)
        axes = len(tensor.shape)
        if not size:
            return tf.zeros([0] * axes)
        return tf.reshape(tf.reshape(tensor, [-1])[start : start + size], [*[1] * (axes - 1), size])
