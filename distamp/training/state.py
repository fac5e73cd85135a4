"""Moves a run's state between live objects and a snapshot."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from distamp.cluster import replicas
from distamp.data.source import Array
from distamp.errors import DistampError
from distamp.run_directory import CHECKPOINTS, WEIGHTS
from distamp.training import checkpoint_files
from distamp.training.checkpoint_files import Snapshot
from distamp.training.run import Run
from distamp.training.step import TrainStep


def capture(run: Run, step: TrainStep, hooks: Sequence[object]) -> Snapshot:
    """Random streams are not in it, since they follow from the seed, the rank and the step."""
    progress = copy.deepcopy(run.progress)
    progress.loss_sum = float(step.loss_sum.numpy())
    for name, hook in _stateful(hooks).items():
        try:
            progress.hook_states[name] = json.loads(json.dumps(hook.get_state()))  # type: ignore[attr-defined]
        except TypeError as error:
            raise DistampError(f"hooks: get_state of {name} should return what JSON can hold: {error}") from None
    return Snapshot(progress, {key: np.array(variable.numpy()) for key, variable in _variables(run).items()})


def restore(run: Run, step: TrainStep, hooks: Sequence[object], arrays: Mapping[str, Array], precision: str) -> None:
    """Only rank 0 has the `arrays`."""
    variables = _variables(run)

    def assign() -> None:
        # The loss scale of another precision means nothing in this one.
        fresh = set() if precision == run.progress.precision else {k for k in variables if k.startswith("scale/")}
        _assign(
            {k: v for k, v in variables.items() if k not in fresh}, {k: a for k, a in arrays.items() if k not in fresh}
        )

    run.cluster.on_rank_0(assign)
    replicas.make_equal(run.cluster, list(variables.values()))
    step.loss_sum.assign(run.progress.loss_sum)
    for name, hook in _stateful(hooks).items():
        if name in run.progress.hook_states:
            hook.set_state(run.progress.hook_states[name])  # type: ignore[attr-defined]


def load_weights(model: keras.Model, origin: str) -> None:
    """From a run directory (its final weights, or else its newest checkpoint), a checkpoint or a weights file."""
    path = Path(origin).expanduser()
    if (path / WEIGHTS).exists():
        path /= WEIGHTS
    if path.is_dir() or path.suffix == ".npz":
        snapshot = checkpoint_files.read_newest(path / CHECKPOINTS) if path.is_dir() else checkpoint_files.read(path)
        if snapshot is None:
            raise DistampError(f"init_from: {path} holds neither {WEIGHTS} nor a checkpoint")
        load_from(snapshot, model)
        return
    try:
        model.load_weights(path)
    except (OSError, ValueError) as error:
        raise DistampError(f"init_from: cannot load {path} into this model: {error!s:.400}") from None


def load_from(snapshot: Snapshot, model: keras.Model, averaged_by: keras.Optimizer | None = None) -> None:
    """Its weights, or their moving average if given a new optimizer like the one that kept it."""
    variables = _numbered("weights", model.weights)
    if averaged_by:
        averaged_by.build(model.trainable_weights)
        variables |= _numbered("slots", averaged_by.variables)
    groups = tuple({key.partition("/")[0] + "/" for key in variables})
    _assign(variables, {key: array for key, array in snapshot.arrays.items() if key.startswith(groups)})
    if averaged_by and averaged_by.iterations.numpy():  # before the first applied update it is all zeros
        averaged_by.finalize_variable_values(model.trainable_weights)


def _variables(run: Run) -> dict[str, keras.Variable]:
    optimizer = run.optimizer
    return {
        **_numbered("weights", run.model.weights),
        **_numbered("slots", optimizer.inner_optimizer.variables),
        **{f"scale/{variable.name}": variable for variable in optimizer.loss_scale_variables},
        "steps": optimizer.iterations,
        "skipped_steps": optimizer.skipped_steps,
    }


def _numbered(group: str, variables: Sequence[keras.Variable]) -> dict[str, keras.Variable]:
    # Not by name, since Keras numbers layers by how many the process has made.
    return {f"{group}/{index}": variable for index, variable in enumerate(variables)}


def _assign(variables: Mapping[str, keras.Variable], arrays: Mapping[str, Array]) -> None:
    for key in [*variables, *arrays]:
        needed, stored = (tuple(each[key].shape) if key in each else "absent" for each in (variables, arrays))
        if needed != stored:
            name = variables[key].path if key in variables else key
            raise DistampError(
                f"the model or optimizer has changed: {name} is {needed}, and {stored} in the checkpoint"
            )
    for key, variable in variables.items():
        variable.assign(arrays[key])


def _stateful(hooks: Sequence[object]) -> dict[str, object]:
    """By class and occurrence, so that adding or removing another hook disturbs none."""
    named: dict[str, object] = {}
    for hook in hooks:
        if hasattr(hook, "get_state"):
            kind = type(hook).__name__
            named[f"{kind}#{sum(name.startswith(f'{kind}#') for name in named)}"] = hook
    return named
