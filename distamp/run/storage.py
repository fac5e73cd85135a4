"""A run's hold on its directory: finds where to go on from, saves, and refuses to mix two runs."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from distamp import run_directory as files
from distamp.cluster import replicas, watchdog
from distamp.cluster.job import Job
from distamp.config import Command, Config, yaml_dialect
from distamp.config.durations import parse_duration
from distamp.config.recipe import recipe_changes
from distamp.errors import DistampError
from distamp.run import checkpoint_files
from distamp.run.deferred import Stored
from distamp.run.progress import Progress
from distamp.run.state import State
from distamp.scaling import Plan


class Storage:
    """Every rank makes each call, and rank 0 alone touches the files. Under `fit` there is no `command`."""

    def __init__(self, job: Job, run_dir: str | None, keep: int, command: Command | None = None) -> None:
        self._job, self._keep, self._command = job, keep, command
        self._config = command.config.as_values() if command else {}
        self.arrays: dict[str, Stored] = {}  # of the checkpoint that is resumed, on rank 0
        replicas.require_same(job.cluster, "config", self._config)
        directory, progress = job.cluster.on_rank_0(lambda: self._open(run_dir))
        job.memory["directory"] = directory
        self.directory, self.progress = Path(directory), Progress(**progress)

    def continue_plan(self, plan: Plan) -> Plan:
        """The plan from where the run stands, with the warm-up that it began with."""
        progress = self.progress
        earlier, first = (
            parse_duration(text, ("epochs", "steps"))
            for text in (progress.config["train"]["duration"], progress.first_duration)
        )
        added = plan.total_examples - dataclasses.replace(plan, duration=earlier).total_examples
        if added < 0:
            raise DistampError(
                f"train.duration was {earlier} and is now {plan.duration}; the run in {self.directory} "
                "can be made longer, but not shorter"
            )
        before, now = (each["eval"] for each in (progress.config, self._config))
        if before.get("best") != now["best"]:  # the scores so far are of another kind
            progress.best_score = None
        if added or (before.get("best"), before.get("patience")) != (now["best"], now["patience"]):
            progress.finished_early, progress.evaluations_without_gain = "", 0
        return dataclasses.replace(
            plan, first_duration=first, steps_done=progress.step, examples_done=progress.examples
        )

    def begin(self, data: str, *, writes: bool = True) -> None:
        """`data` is the fingerprint of the data, which must be the run's own."""
        replicas.require_same(self._job.cluster, "data set", data)
        saved = self.progress.data
        if saved not in ("", data, data.partition(";")[0]):
            raise self._another_run(self.directory, [f"the data was {saved} and is now {data}"])
        self.progress.data, self.progress.config = data, self._config
        if writes and self._job.cluster.rank == 0:
            if self.progress.step:
                (self.directory / files.HAS_SAVED).touch()
            (self.directory / files.STOPPED).unlink(missing_ok=True)
            checkpoint_files.set_aside_after(self.directory / files.CHECKPOINTS, self.progress.examples)

    def save(self, state: State) -> None:
        folder = self.directory / files.CHECKPOINTS
        watchdog.arrive()
        with watchdog.patiently():
            state.save(self.progress, lambda snapshot: checkpoint_files.write(folder, snapshot, self._keep))

    def _open(self, run_dir: str | None) -> tuple[str, dict[str, Any]]:
        command, memory = self._command, self._job.memory
        progress = Progress(self._config, first_duration=str(command.config.train.duration) if command else "")
        if command and command.benchmark:  # it starts afresh, and leaves any run alone
            return os.devnull, dataclasses.asdict(progress)
        if command and command.eval_only:
            directory = Path(str(run_dir)).expanduser()
        else:
            directory = files.create(memory.get("directory", run_dir), command.config_name if command else "fit")
            self._job.held.enter_context(files.locked(directory))
        if snapshot := memory.get("snapshot") or checkpoint_files.read_newest(directory / files.CHECKPOINTS):
            progress, self.arrays = snapshot.progress, dict(snapshot.arrays)
            self._require_same_recipe(directory, progress.config)
        elif command and command.eval_only:
            raise DistampError(f"run_dir: {directory} holds no checkpoint to evaluate")
        else:
            self._require_nothing_to_lose(directory)
        return str(directory), dataclasses.asdict(progress)

    def _require_same_recipe(self, directory: Path, saved: dict[str, Any]) -> None:
        config: Config | None = self._command.config if self._command else None
        if bool(saved) != bool(config):
            raise DistampError(f"run_dir: {directory} holds a run of {'train.py' if saved else 'fit'}; name another")
        if config and (changes := recipe_changes(saved, config)):
            raise self._another_run(directory, changes)

    def _another_run(self, directory: Path, changes: list[str]) -> DistampError:
        to_go_on = f"Pass {directory / files.CONFIG} to go on with that one" if self._command else "Undo that"
        return DistampError(
            f"run_dir: {directory} holds another run: {'; '.join(changes)}. {to_go_on}, or name another run_dir"
        )

    def _require_nothing_to_lose(self, directory: Path) -> None:
        """Without a checkpoint, only a run that was killed before its first one may be started again."""
        results = [files.SUMMARY, f"model{files.WEIGHTS}"] if self._command else []
        for name in (*results, files.STOPPED, files.HAS_SAVED):
            if (directory / name).exists():
                raise DistampError(
                    f"run_dir: {directory} holds a {name} but no checkpoint; "
                    f"put its {files.CHECKPOINTS}/ back, or name another run_dir"
                )
        if self._command and (directory / files.METRICS).exists():
            saved = directory / files.CONFIG
            if not files.is_our_config(saved):
                raise DistampError(f"run_dir: {directory} holds another program's {files.METRICS}; name another")
            self._require_same_recipe(directory, yaml_dialect.parse(saved.read_bytes(), str(saved)))
