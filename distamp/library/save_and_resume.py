"""`distamp.SaveAndResume`: a run's checkpoints, signals and watchdog, under `model.fit`."""

import contextlib
import os
import signal
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from distamp import run_directory
from distamp.cluster import replicas, watchdog
from distamp.cluster.interruptions import Interruptions
from distamp.cluster.job import Job
from distamp.cluster.launch import init
from distamp.config.loading import Layer, validate
from distamp.errors import DistampError
from distamp.internals import trainer
from distamp.library.fit import Fit, fit_of, optimizers_of
from distamp.library.steps import CustomStep
from distamp.run.scores import as_scores
from distamp.run.state import State
from distamp.run.storage import Storage
from distamp.run.timing import Periodic

# What Keras's own callbacks remember between epochs.
_MEMORY = ("best", "best_epoch", "wait", "stopped_epoch", "cooldown_counter", "history", "epoch")
_finished: weakref.WeakKeyDictionary[keras.Model, tuple[Path, int]] = weakref.WeakKeyDictionary()


class SaveAndResume(keras.callbacks.Callback):
    """Give it to `fit` on all ranks. The same program then goes on from the update at which it was stopped or killed.

    On USR1, TERM or Ctrl-C, or at `time_limit`, it saves and exits with status 0.

    Args:
        run_dir: by default the one that the job script names in DISTAMP_RUN_DIR.
        every, keep, timeout, time_limit: as under `checkpoint` and `cluster` in a config.
    """

    keeps_fit = True

    def __init__(self, run_dir: str | os.PathLike[str] | None = None, every: str | None = None, **options: Any) -> None:
        super().__init__()
        self._run_dir = os.fspath(run_dir or os.environ.get("DISTAMP_RUN_DIR") or "")
        if not self._run_dir:
            raise DistampError("SaveAndResume needs a run_dir, as an argument or in DISTAMP_RUN_DIR")
        checkpoint = {key: value for key, value in (("every", every), ("keep", options.pop("keep", None))) if value}
        sections = {"data": {"name": "synthetic"}, "checkpoint": checkpoint, "cluster": options}
        self._config = validate([Layer("SaveAndResume", sections)])
        self._interruptions = Interruptions(self._config.cluster.time_limit)
        self.batches_to_pass_over = self._batches_to_read = 0
        self.has_resumed = False

    def on_train_begin(self, logs: Any = None) -> None:
        if fit_of(self.model) is None:
            raise DistampError("SaveAndResume needs a model that distamp.compile has compiled")

    @contextlib.contextmanager
    def keeping(self, fit: Fit, data: Any, steps: int | None) -> Iterator[None]:
        """Around the whole of `fit`."""
        cluster, epochs = init(), fit.epochs
        is_endless = epochs is not None and data.cardinality() == tf.data.INFINITE_CARDINALITY
        if not (epochs and steps) or not (is_endless or data.cardinality() == steps == epochs.steps):
            raise DistampError(
                "SaveAndResume can find its place again only in arrays that all ranks have, or in a whole "
                "distamp.shard(examples, batch_size); with steps_per_epoch, add .repeat() to that"
            )
        self._fit, self._epochs, self._steps = fit, epochs, steps
        self._interruptions.catch(signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
        job = self._job = Job(
            self._interruptions, cluster, watchdog.Watchdog(cluster, self._config.cluster.timeout.seconds or 0), {}
        )
        try:
            with job.held, job.watchdog:
                job.watchdog.allow_slow_work()
                self._storage = Storage(job, self._run_dir, self._config.checkpoint.keep)
                self._first_batch = self._peek(data)
                for callback in fit.callbacks:
                    if isinstance(callback, keras.callbacks.CSVLogger) and self._storage.progress.step:
                        callback.append = True
                with contextlib.suppress(_Stop):
                    yield
                    return
        finally:
            self._interruptions.release()
        raise SystemExit(0)  # so that what follows `fit` never takes the model for a finished one

    def resume(self) -> None:
        """After the other callbacks have started, and so have reset themselves."""
        fit, storage, model = self._fit, self._storage, self._fit.model
        fit.prepare(self._first_batch)
        self._global_batch = self._epochs.batch_size * self._job.cluster.size * fit.step.accumulate
        self._periodic = Periodic(self._config.checkpoint.every, self._epochs.count)
        tracked = {"model": model, **{name: each for name, each in optimizers_of(model).items() if each.built}}
        tracked |= {
            "metrics": _Holder(model.metrics_variables),
            "callbacks": _Memories([*fit.callbacks, model.history]),
        }
        tracked |= {"draws": fit.step.updates} if isinstance(fit.step, CustomStep) else {}
        self._best = _BestWeights(model, fit.callbacks)
        self._state = State(self._job.cluster, {**tracked, "best": self._best})
        storage.begin(f"{self._epochs.fingerprint}, in global batches of {self._global_batch}")
        self._place = place = storage.progress.fit
        self.has_resumed = bool(place)
        if not place:
            place.update(first_pass=self._epochs.next_epoch, epoch=0, updates_in_epoch=0, epochs_done=0, is_over=False)
            self._resumed_epoch = None
            return
        if (
            _finished.get(model) == (storage.directory, storage.progress.step)
            and self.params["epochs"] <= place["epochs_done"]
        ):
            raise DistampError(
                f"this model's last fit has finished in {storage.directory}; give this one another run_dir"
            )
        self._restore()
        is_mid_epoch = place["updates_in_epoch"] > 0
        self._resumed_epoch = place["epoch"] if is_mid_epoch else None
        trainer.set_initial_epoch(model, self.params["epochs"] if place["is_over"] else place["epoch"])
        batches = min(place["updates_in_epoch"] * fit.step.accumulate, self._steps)
        passes, self._batches_to_read = divmod(place["epochs_done"] * self._steps + batches, self._epochs.steps)
        self._epochs.next_epoch = place["first_pass"] + passes
        self._epochs.source.skip_epochs(passes)
        self.batches_to_pass_over = -(-batches // model.steps_per_execution)
        self._say(f"resuming after update {storage.progress.step}, in epoch {place['epoch'] + 1}")

    def begin_epoch(self, epoch: int) -> None:
        """After Keras has reset the metrics, and the callbacks have made changes that the checkpoint already holds."""
        if epoch == self._resumed_epoch:
            self._restore()
        else:
            if self._place["updates_in_epoch"]:
                self._place["epochs_done"] += 1
            self._place.update(epoch=epoch, updates_in_epoch=0)
        self._storage.arrays.clear()
        self._job.watchdog.expect_progress()

    def pass_over(self) -> dict[str, Any]:
        self.batches_to_pass_over -= 1
        return dict(self._place["logs"])

    def catch_up(self, iterator: Iterator[Any]) -> None:
        while self._batches_to_read:
            self._batches_to_read -= 1
            watchdog.arrive()
            next(iterator)

    def before_batch(self) -> None:
        wishes = {"checkpoint": self._periodic.time_is_up(), "stop": self._interruptions.reason is not None}
        self._fit.flags.set(name for name, is_wished in wishes.items() if is_wished)

    def after_updates(self, updates: int) -> None:
        progress, asked = self._storage.progress, self._fit.flags.take()
        self._place["updates_in_epoch"] += updates
        is_due = bool(asked)
        for _ in range(updates):
            progress.step += 1
            progress.examples += self._global_batch
            is_due |= self._periodic.period_has_ended(progress, self._global_batch)
        if is_due:
            self._save()
        if "stop" in asked:
            reason = next(filter(None, self._job.cluster.gather(self._interruptions.reason)))
            record = {
                "step": progress.step,
                "steps": self.params["epochs"] * -(-self._steps // self._fit.step.accumulate),
                "reason": reason,
            }
            self._job.cluster.on_rank_0(lambda: run_directory.note_stop(self._storage.directory, record))
            self._say(
                "stopped by {reason} at update {step} of {steps}, and saved; run it again to go on".format(**record)
            )
            raise _Stop

    def finish(self) -> None:
        place, progress = self._place, self._storage.progress
        if place["updates_in_epoch"]:
            place.update(epoch=place["epoch"] + 1, epochs_done=place["epochs_done"] + 1, updates_in_epoch=0)
            place["is_over"] = bool(self._fit.model.stop_training)
            self._save()
        _finished[self._fit.model] = self._storage.directory, progress.step

    def _peek(self, data: tf.data.Dataset) -> Any:
        """A batch to build the model with. Taking it must not count as an epoch."""
        epoch = self._epochs.next_epoch
        batch = next(iter(data))
        self._epochs.next_epoch = epoch
        return batch

    def _restore(self) -> None:
        self._state.restore(self._storage.progress, self._storage.arrays)
        self._best.give_back()

    def _save(self) -> None:
        watchdog.arrive()
        self._best.take()
        self._place["logs"] = as_scores(self._fit.step.reported)
        self._state.require_sound(self._storage.progress.step)
        self._storage.save(self._state)
        self._periodic.restart()

    def _say(self, line: str) -> None:
        if self._job.cluster.rank == 0:
            print(f"\n{line}", flush=True)


class _Stop(BaseException):
    pass


class _Holder:
    def __init__(self, variables: list[keras.Variable]) -> None:
        self.variables = variables


class _Memories:
    """What the callbacks remember, by their class, since rank 0 may have more of them."""

    def __init__(self, callbacks: list[keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, Any] = {}
        for callback in callbacks:
            kind = type(callback).__name__
            self._callbacks[f"{kind}#{sum(name.startswith(f'{kind}#') for name in self._callbacks)}"] = callback

    def get_state(self) -> dict[str, Any]:
        def memory(callback: Any) -> Any:
            kept = {key: value for key, value in vars(callback).items() if key in _MEMORY and not tf.is_tensor(value)}
            return keras.tree.map_structure(lambda value: np.asarray(value).tolist(), kept)

        return {
            name: each.get_state() if hasattr(each, "get_state") else memory(each)
            for name, each in self._callbacks.items()
        }

    def set_state(self, states: dict[str, Any]) -> None:
        for name, callback in self._callbacks.items():
            if name in states:
                state = keras.tree.map_structure(lambda value: value, states[name])
                callback.set_state(state) if hasattr(callback, "set_state") else vars(callback).update(state)


class _BestWeights:
    """Those that an EarlyStopping keeps to put back at the end, in variables that a checkpoint can hold."""

    def __init__(self, model: keras.Model, callbacks: list[keras.callbacks.Callback]) -> None:
        self._keeper = next((each for each in callbacks if getattr(each, "restore_best_weights", False)), None)
        is_needed = init().gather(self._keeper is not None)[0]
        with tf.device("/CPU:0"):
            values = [False, *model.get_weights()] if is_needed else []
            self.variables = [tf.Variable(value, trainable=False) for value in values]

    def take(self) -> None:
        if self.variables:
            best = self._keeper.best_weights if self._keeper else None
            for variable, value in zip(self.variables, [best is not None, *(best or [])], strict=False):
                variable.assign(value)
            replicas.make_equal(init(), self.variables)

    def give_back(self) -> None:
        if self._keeper and self.variables and self.variables[0].numpy():
            self._keeper.best_weights = [variable.numpy() for variable in self.variables[1:]]
