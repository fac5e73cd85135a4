"""Moves a run's state between live objects and a snapshot."""

import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from distamp.cluster import replicas
from distamp.cluster.collectives import Cluster
from distamp.errors import DistampError
from distamp.internals.layers import Variable, set_trainable_flags, tf_variable, trainable_flags, variables_of, view_of
from distamp.internals.optimizers import trained_by
from distamp.models.fingerprint import change_between, fingerprint
from distamp.run.checkpoint_files import Snapshot
from distamp.run.deferred import Deferred, Stored
from distamp.run.progress import Progress
from distamp.run.weights import assign_all
from distamp.step.optimizer import DistributedOptimizer
from distamp.step.shards import Shards


class State:
    """The tracked things by name, and the hooks. Random draws are not in it, since they follow from the step."""

    def __init__(self, cluster: Cluster, tracked: Mapping[str, Any], hooks: Sequence[object] = ()) -> None:
        self._cluster = cluster
        self.optimizers = {name: each for name, each in tracked.items() if isinstance(each, DistributedOptimizer)}
        self.models = {name: each for name, each in tracked.items() if isinstance(each, keras.Model)}
        self._layers = {name: each for name, each in tracked.items() if isinstance(each, keras.Layer)}
        self._stateful = {name: each for name, each in tracked.items() if hasattr(each, "get_state")} | _by_class(hooks)
        self._holders = {
            name: each for name, each in tracked.items() if name not in {**self.optimizers, **self._stateful}
        }
        self._first_flags = {name: trainable_flags([layer]) for name, layer in self._layers.items()}
        self._fingerprints = cluster.on_rank_0(lambda: {name: fingerprint(m) for name, m in self.models.items()})

    @property
    def variables(self) -> dict[str, Variable]:
        """By their keys in a checkpoint. Those are numbers, since Keras names layers by how many it has made."""
        groups = {f"{name}/weights": variables_of(thing) for name, thing in self._holders.items()}
        single: dict[str, Variable] = {}
        for name, optimizer in self.optimizers.items():
            groups[f"{name}/slots"] = optimizer.inner_optimizer.variables
            groups[f"{name}/statistics"] = [average for _, average in optimizer.statistics.pairs]
            single |= {f"{name}/scale/{variable.name}": variable for variable in optimizer.loss_scale_variables}
            single |= {f"{name}/steps": optimizer.iterations, f"{name}/skipped_steps": optimizer.skipped_steps}
        return {f"{group}/{i}": variable for group, each in groups.items() for i, variable in enumerate(each)} | single

    @property
    def replicated(self) -> list[Variable]:
        sharded = self._sharded()
        return [variable for key, variable in self.variables.items() if key not in sharded]

    def require_sound(self, step: int) -> None:
        """Call it on all ranks."""
        replicas.require_equal(self._cluster, self.replicated, step)
        for optimizer in self.optimizers.values():
            optimizer.require_progress()

    def capture(self, progress: Progress) -> Snapshot:
        """A copy of a state that is not sharded."""
        return Snapshot(self._describe(progress), {key: np.array(view_of(v)) for key, v in self.variables.items()})

    def save(self, progress: Progress, write: Callable[[Snapshot], None]) -> None:
        """Call it on all ranks. Rank 0 writes, and the others hand over their shards as it asks for them."""
        cluster, variables, sharded = self._cluster, self.variables, self._sharded()

        def gather(key: str) -> Any:
            cluster.gather(key)
            return sharded[key].gather(variables[key])

        def lead() -> None:
            arrays: dict[str, Stored] = {
                key: Deferred(variable.shape, functools.partial(view_of, variable))
                for key, variable in variables.items()
            }
            arrays |= {key: Deferred(shape, functools.partial(gather, key)) for key, shape in self._wholes().items()}
            try:
                write(Snapshot(self._describe(progress), arrays))
            finally:
                cluster.gather(None)

        while cluster.rank != 0 and (key := cluster.gather(None)[0]):
            sharded[key].gather(variables[key])
        cluster.on_rank_0(lead)

    def mark(self, progress: Progress) -> Callable[[], None]:
        """Returns a function that puts this rank's state back. TensorFlow copies only what is changed meanwhile."""
        progress, values = self._describe(progress), [(v, tf_variable(v).read_value()) for v in self.variables.values()]

        def rewind() -> None:
            self._repeat_unfreezing(progress)
            for variable, value in values:
                variable.assign(value)
            self._set_states(progress)

        return rewind

    def _describe(self, progress: Progress) -> Progress:
        progress, variables = copy.deepcopy(progress), self.variables
        keys = {id(variable): key for key, variable in reversed(variables.items())}
        for name, thing in self._stateful.items():
            try:
                progress.hook_states[name] = json.loads(json.dumps(thing.get_state()))
            except TypeError as error:
                raise DistampError(f"get_state of {name} should return what JSON can hold: {error}") from None
        pairs = [pair for optimizer in self.optimizers.values() for pair in optimizer.averages()]
        progress.averages = {keys[id(v)]: keys[id(average)] for v, average in pairs if id(v) in keys}
        progress.trained = {name: [keys.get(id(v), "") for v in trained_by(o)] for name, o in self.optimizers.items()}
        flags = {name: trainable_flags([layer]) for name, layer in self._layers.items()}
        progress.trainable = {name: now for name, now in flags.items() if now != self._first_flags[name]}
        progress.models = self._fingerprints
        return progress

    def restore(self, progress: Progress, arrays: Mapping[str, Stored], *, keeps_scale: bool = True) -> None:
        """Call it on all ranks. Only rank 0 has the `arrays`."""
        for name, now in self._fingerprints.items():
            if change := change_between(progress.models.get(name, {}), now):
                raise DistampError(
                    f"the code of {name} has changed since the run began: {change}. Undo that, or start a new run "
                    "from this one's weights with init_from"
                )
        self._repeat_unfreezing(progress)

        def assign() -> None:
            variables, stored = self.variables, dict(arrays)
            for key in [key for key in variables if "/scale/" in key and not keeps_scale]:
                stored[key] = variables[key].numpy()  # the loss scale of another precision means nothing in this one
            keys = {id(variable): key for key, variable in variables.items()}
            for live, average in (pair for each in self.optimizers.values() for pair in each.statistics.pairs):
                if progress.averages is None and keys.get(id(live)) in stored:  # format 1 did not average these
                    stored[keys[id(average)]] = stored[keys[id(live)]]
            assign_all(variables, stored, self._wholes())

        self._cluster.on_rank_0(assign)
        replicas.make_equal(self._cluster, self.replicated)
        variables = self.variables
        for key, shards in self._sharded().items():
            slot = variables[key]
            whole = arrays[key] if self._cluster.rank == 0 else np.empty(shards.places[id(slot)].shape, slot.dtype)
            shards.assign(slot, self._cluster.broadcast(np.asarray(whole, slot.dtype)))
        self._set_states(progress)

    def _sharded(self) -> dict[str, Shards]:
        """The keys of the slots of which each rank has a part."""
        optimizers = [optimizer for optimizer in self.optimizers.values() if optimizer.shards]
        return {k: o.shards for k, v in self.variables.items() for o in optimizers if o.shards and o.is_sharded(v)}

    def _wholes(self) -> dict[str, tuple[int, ...]]:
        variables = self.variables
        return {key: shards.places[id(variables[key])].shape for key, shards in self._sharded().items()}

    def _set_states(self, progress: Progress) -> None:
        for name, thing in self._stateful.items():
            if name in progress.hook_states:
                thing.set_state(progress.hook_states[name])

    def _repeat_unfreezing(self, progress: Progress) -> None:
        for name, flags in progress.trainable.items():
            if name in self._layers and len(flags) == len(self._first_flags[name]):
                set_trainable_flags([self._layers[name]], flags)
        variables = self.variables
        for name, optimizer in self.optimizers.items():
            trained = [variables[key] for key in progress.trained.get(name, []) if key in variables]
            if trained:
                optimizer.add_variables(trained, [])
            if trained and list(map(id, trained)) != list(map(id, trained_by(optimizer))):
                raise DistampError(
                    f"{name} trains other variables than when the run began; undo that, or use init_from"
                )


def _by_class(hooks: Sequence[object]) -> dict[str, Any]:
    """Those with a state, by class and occurrence, so that adding or removing another hook disturbs none."""
    named: dict[str, Any] = {}
    for hook in hooks:
        if hasattr(hook, "get_state"):
            kind = type(hook).__name__
            named[f"{kind}#{sum(name.startswith(f'{kind}#') for name in named)}"] = hook
    return named
