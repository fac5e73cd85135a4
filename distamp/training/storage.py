"""A run's hold on its directory: finds where to go on from, and refuses to mix two runs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from distamp import run_directory
from distamp.cluster import replicas
from distamp.cluster.job import Job
from distamp.config import Command, yaml_dialect
from distamp.config.durations import parse_duration
from distamp.config.recipe import recipe_changes
from distamp.data.source import Array
from distamp.errors import DistampError
from distamp.scaling import Plan
from distamp.training import checkpoint_files, state
from distamp.training.progress import Progress
from distamp.training.run import Run
from distamp.training.step import TrainStep


@dataclasses.dataclass(frozen=True)
class Storage:
    directory: Path
    config: dict[str, Any]
    progress: Progress  # on all ranks
    arrays: dict[str, Array]  # of the checkpoint that is resumed, on rank 0

    def continue_plan(self, plan: Plan) -> Plan:
        """The plan from where the run stands, with the warm-up that it began with."""
        progress = self.progress
        earlier, first = (
            parse_duration(text, ("epochs", "steps"))
            for text in (progress.config["train"]["duration"], progress.first_duration)
        )
        if plan.total_examples < dataclasses.replace(plan, duration=earlier).total_examples:
            raise DistampError(
                f"train.duration was {earlier} and is now {plan.duration}; the run in {self.directory} "
                "can be made longer, but not shorter"
            )
        return dataclasses.replace(
            plan, first_duration=first, steps_done=progress.step, examples_done=progress.examples
        )

    def restore(
        self, run: Run, step: TrainStep, hooks: Sequence[object], *, precision: str, init_from: str | None
    ) -> None:
        """Brings all ranks to the checkpoint's state, or a new run to the weights that it starts from."""
        if self.progress.step:
            state.restore(run, step, hooks, self.arrays, precision)
        elif init_from:
            run.cluster.on_rank_0(lambda: state.load_weights(run.model, init_from))
            replicas.make_equal(run.cluster, run.model.weights)
        self.arrays.clear()
        tf.random.set_seed(run.seed + run.cluster.rank)  # for layers that draw from TensorFlow and not from Keras
        self.progress.config, self.progress.precision = self.config, precision


def open_storage(job: Job, command: Command, data: str) -> Storage:
    """Takes the run directory for this job. `data` is the data set's fingerprint."""
    config = command.config.model_dump(by_alias=True)
    replicas.require_same(job.cluster, "config", config)
    replicas.require_same(job.cluster, "data set", data)
    arrays: dict[str, Array] = {}

    if command.benchmark:  # it starts afresh, and leaves any run alone
        return Storage(Path(os.devnull), config, Progress(config, data, config["train"]["duration"]), arrays)

    def open_on_rank_0() -> tuple[str, dict[str, Any]]:
        if command.eval_only:
            directory = Path(config["run_dir"]).expanduser()
        else:
            directory = run_directory.create(job.memory.get("directory", config["run_dir"]), command.config_name)
            job.held.enter_context(run_directory.locked(directory))
        snapshot = job.memory.get("snapshot") or checkpoint_files.read_newest(directory / run_directory.CHECKPOINTS)
        if snapshot:
            progress = snapshot.progress
            arrays.update(snapshot.arrays)
            _require_same_recipe(directory, progress.config, config, progress.data, data)
        elif command.eval_only:
            raise DistampError(f"run_dir: {directory} holds no checkpoint to evaluate")
        else:
            progress = Progress(config, data, first_duration=config["train"]["duration"])
            _require_nothing_to_lose(directory, config)
        return str(directory), dataclasses.asdict(progress)

    directory, progress = job.cluster.on_rank_0(open_on_rank_0)
    job.memory["directory"] = directory
    return Storage(Path(directory), config, Progress(**progress), arrays)


def _require_same_recipe(
    directory: Path, saved: Mapping[str, Any], config: dict[str, Any], saved_data: str = "", data: str = ""
) -> None:
    changes = recipe_changes(dict(saved), config)
    if saved_data != data:
        changes.append(f"the data was {saved_data} and is now {data}")
    if changes:
        raise DistampError(
            f"run_dir: {directory} holds another run: {'; '.join(changes)}. "
            f"Pass {directory / run_directory.CONFIG} to go on with that one, or name another run_dir"
        )


def _require_nothing_to_lose(directory: Path, config: dict[str, Any]) -> None:
    """Without a checkpoint, only a run that was killed before its first one may be started again."""
    for name in (run_directory.SUMMARY, run_directory.WEIGHTS):
        if (directory / name).exists():
            raise DistampError(f"run_dir: {directory} holds a {name} but no checkpoint; name another run_dir")
    if (directory / run_directory.METRICS).exists():
        saved = directory / run_directory.CONFIG
        if not run_directory.is_our_config(saved):
            raise DistampError(f"run_dir: {directory} holds another program's {run_directory.METRICS}; name another")
        _require_same_recipe(directory, yaml_dialect.parse(saved.read_bytes(), str(saved)), config)
