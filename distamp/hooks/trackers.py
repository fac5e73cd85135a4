"""Sends the config, the metrics and the summary to MLflow or Weights & Biases, from a thread of rank 0."""

import abc
import collections
import functools
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from distamp import run_directory as files
from distamp.extras import require_extra
from distamp.hooks.tensorboard import scalars_of
from distamp.run.run import Run
from distamp.structure import named_leaves

RETRY_SECONDS = 30
LAST_WAIT_SECONDS = 20  # at the end of a run, for what has not been sent yet


class Tracker(abc.ABC):
    """Calls wait in a queue and are tried until they succeed, so a tracker that is down or hangs costs no step."""

    name: str  # of its library, its extra and its hook

    def __init__(self) -> None:
        require_extra(self.name, self.name)
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._has_work, self._is_ending = threading.Event(), threading.Event()
        self._sender: threading.Thread | None = None
        self._outcome = "failed"

    @abc.abstractmethod
    def open(self, title: str, config: dict[str, Any], known_id: str | None) -> None:
        """Starts a tracked run and notes its id, or goes on with the known one."""

    @abc.abstractmethod
    def log(self, values: dict[str, float], step: int, seconds: float) -> None: ...

    @abc.abstractmethod
    def summarize(self, summary: dict[str, Any], step: int) -> None: ...

    @abc.abstractmethod
    def close(self, outcome: str) -> None:
        """The outcome is finished, stopped or failed."""

    def note_id(self, tracked_id: str) -> None:
        # In a file of its own, since a run may be killed before its first checkpoint.
        files.write_text(self._id_file, tracked_id)

    def on_start(self, run: Run) -> None:
        if run.cluster.rank > 0:
            return
        self.directory = run.directory.resolve()
        self._id_file = self.directory / f"run-id.{self.name}"
        self._sender = threading.Thread(target=self._send_all, name=self.name, daemon=True)
        self._sender.start()
        config = {key: value for key, value in run.config.as_values().items() if key != "hooks"}  # a uri may hold a key
        self._ask(lambda: self.open(self.directory.name, config, self._known_id()))

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        self._ask(self.log, scalars_of("train", record) | scalars_of("usage", run.usage), run.step, time.time())

    def on_eval(self, run: Run, record: dict[str, Any]) -> None:
        self._ask(self.log, scalars_of("eval", record["eval"]), run.step, time.time())

    def on_stop(self, run: Run, record: dict[str, Any]) -> None:
        self._outcome = "stopped"

    def on_end(self, run: Run, record: dict[str, Any]) -> None:
        self._outcome = "finished"
        self._ask(self.summarize, dict(named_leaves({**record, "precision": run.precision.mode})), run.step)

    def on_exit(self, run: Run) -> None:
        if self._sender:
            with run.patiently():
                self._ask(self.close, self._outcome)
                self._is_ending.set()
                self._has_work.set()
                self._sender.join(LAST_WAIT_SECONDS)
            if self._calls:
                self._warn(f"has not got all of this run; {self.directory / files.METRICS} has")

    def _known_id(self) -> str | None:
        return self._id_file.read_text().strip() if self._id_file.exists() else None

    def _ask(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._sender:
            self._calls.append(functools.partial(function, *arguments))
            self._has_work.set()

    def _send_all(self) -> None:
        has_warned = False
        while not self._is_ending.is_set() or self._calls:
            is_last_try = self._is_ending.is_set()
            if not self._calls:
                self._has_work.wait()
                self._has_work.clear()
                continue
            try:
                self._calls[0]()
                self._calls.popleft()
            except Exception as error:
                if not has_warned:
                    self._warn(f"failed, and will be tried again while training goes on: {error!s:.300}")
                has_warned = True
                if is_last_try:
                    return
                self._is_ending.wait(RETRY_SECONDS)

    def _warn(self, text: str) -> None:
        print(f"warning: {self.name} {text}\n", end="", file=sys.stderr, flush=True)


class Mlflow(Tracker):
    name = "mlflow"

    def __init__(self, uri: str | None = None, experiment: str | None = None) -> None:
        super().__init__()
        self._uri, self._experiment = uri, experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "distamp")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

    def open(self, title: str, config: dict[str, Any], known_id: str | None) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = client = mlflow.MlflowClient(self._uri)
        try:
            tracked = client.get_run(known_id) if known_id else None
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            tracked = None  # this is another store
        if tracked is None or tracked.info.lifecycle_stage != "active":
            found = client.get_experiment_by_name(self._experiment)
            experiment_id = found.experiment_id if found else client.create_experiment(self._experiment)
            tracked = client.create_run(experiment_id, run_name=title)
            self.note_id(tracked.info.run_id)
        self._id, first = tracked.info.run_id, tracked.data.params
        client.update_run(self._id, "RUNNING")
        now = {_mlflow_key(key.replace("/", ".")): str(value) for key, value in named_leaves(config)}
        # MLflow refuses to change a parameter, so what a resume has changed becomes a tag.
        changed = [key for key in now if first.get(key, now[key]) != now[key] or f"now.{key}" in tracked.data.tags]
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in now.items() if key not in first],
            tags=[RunTag(f"now.{key}", now[key]) for key in changed],
        )

    def log(self, values: dict[str, float], step: int, seconds: float) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(_mlflow_key(key), value, int(seconds * 1000), step) for key, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def summarize(self, summary: dict[str, Any], step: int) -> None:
        self.log(scalars_of("summary", summary), step, time.time())
        for key, value in summary.items():
            if isinstance(value, str):
                self._client.set_tag(self._id, _mlflow_key(f"summary/{key}"), value)

    def close(self, outcome: str) -> None:
        self._client.set_terminated(self._id, "KILLED" if outcome == "stopped" else outcome.upper())


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", name)  # it refuses a whole batch for one other character


class Wandb(Tracker):
    name = "wandb"

    def __init__(self, project: str | None = None, entity: str | None = None, mode: str | None = None) -> None:
        super().__init__()
        project = project or os.environ.get("WANDB_PROJECT", "distamp")
        self._options: dict[str, Any] = {"project": project, "entity": entity, "mode": mode}
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def open(self, title: str, config: dict[str, Any], known_id: str | None) -> None:
        import wandb

        self.note_id(tracked_id := known_id or uuid.uuid4().hex[:16])
        settings = wandb.Settings(console="off", quiet=True)  # it would take over the stream that the live bar is on
        self._run = wandb.init(
            id=tracked_id, resume="allow", name=title, dir=self.directory, settings=settings, **self._options
        )
        self._run.config.update(config, allow_val_change=True)
        # W&B drops a line whose own step goes back, as it does after a kill. So ours is a value like the others.
        self._run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, float], step: int, seconds: float) -> None:
        self._run.log({**values, "step": step})

    def summarize(self, summary: dict[str, Any], step: int) -> None:
        self._run.summary.update({f"summary/{key}": value for key, value in summary.items()})

    def close(self, outcome: str) -> None:
        self._run.finish(exit_code=int(outcome == "failed"))
