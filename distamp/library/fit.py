"""Makes Keras's `fit` and `evaluate` serve all ranks as one, for every model that has a DistributedOptimizer."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from distamp.cluster import replicas, watchdog
from distamp.cluster.flags import Flags
from distamp.cluster.launch import init
from distamp.errors import DistampError
from distamp.internals import trainer
from distamp.internals.optimizers import rate_setting
from distamp.library import fit_data
from distamp.library.fit_callbacks import Callbacks, without_twins
from distamp.library.sharding import epochs_of
from distamp.library.steps import CustomStep, StockStep, TestStep
from distamp.step import context
from distamp.step.logs import HOLDS_NAN
from distamp.step.optimizer import DistributedOptimizer
from distamp.step.schedules import Schedule

__all__ = ["DistributedOptimizer", "compile"]

CHECK_EVERY = 100  # updates between looks at whether they are all being skipped
Stock = Callable[..., Any]


def compile(model: keras.Model, optimizer: Any = None, *arguments: Any, **options: Any) -> None:
    """Like `model.compile`, with each optimizer in a DistributedOptimizer. `fit` then trains on all ranks as one."""

    def wrapped(value: Any) -> Any:
        is_plain = isinstance(value, keras.Optimizer) and not isinstance(value, DistributedOptimizer)
        return DistributedOptimizer(value) if is_plain else value

    first = [] if optimizer is None else [wrapped(keras.optimizers.get(optimizer))]
    options = {key: wrapped(value) for key, value in options.items()}
    parameters = inspect.signature(model.compile).parameters
    if (
        first
        and not arguments
        and ("optimizer" in parameters or all(p.kind is p.VAR_KEYWORD for p in parameters.values()))
    ):
        options["optimizer"] = first.pop()
    model.compile(*first, *map(wrapped, arguments), **options)
    for name, value in list(vars(model).items()):  # those that the model has made itself
        is_keras_own = type(value) is keras.optimizers.LossScaleOptimizer
        if (replacement := wrapped(value.inner_optimizer if is_keras_own else value)) is not value:
            setattr(model, name, replacement)


def optimizers_of(model: keras.Model) -> dict[str, DistributedOptimizer]:
    return {name: value for name, value in vars(model).items() if isinstance(value, DistributedOptimizer)}


def fit_of(model: keras.Model) -> Fit | None:
    if not (model.compiled and optimizers_of(model)):
        return None
    known = vars(model).get("distamp_fit")
    if known is None or known.compilation is not trainer.compilation_of(model):
        known = vars(model)["distamp_fit"] = Fit(model)
    return known


class Fit:
    """Stands in for a few methods of one compiled model. Each gets the stock method as its first argument."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.compilation = model, trainer.compilation_of(model)
        self.step: Any = None
        self.keeper: Any = None  # a SaveAndResume
        self.has_passed_over = False
        self._test_steps: dict[tuple[bool, bool], TestStep] = {}
        self._test_step: TestStep | None = None  # while all ranks evaluate together
        self._is_evaluating = self._may_be_shared = self._has_updated = False
        self._ranks_are_equal = self._is_padded = self._data_is_checked = False
        self._updates = self._untold_updates = 0
        self._flags: Flags | None = None

    @property
    def flags(self) -> Flags:
        self._flags = self._flags or Flags(init())
        return self._flags

    def fit(self, stock: Stock, *positional: Any, **options: Any) -> Any:
        cluster, arguments = init(), dict(inspect.signature(stock).bind(*positional, **options).arguments)
        given = arguments.get("callbacks")
        given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or [])
        self._untold_updates = 0
        self.keeper = next((each for each in given if hasattr(each, "keeps_fit")), None)
        replicas.require_same(cluster, "SaveAndResume", self.keeper is None, "give that callback to all ranks")
        if cluster.size > 1 or self.keeper:
            fit_data.shard_arrays(cluster, arguments)
        data = arguments.get("x")
        self.epochs = epochs_of(data)
        self._data_is_checked = self.epochs is not None or trainer.are_arrays(data)
        self._ranks_are_equal = False  # weights may have been loaded since, perhaps on rank 0 alone
        self._is_padded = bool(self.epochs and self.epochs.has_padding_weights)
        steps = arguments.get("steps_per_epoch") or _length_of(data, arguments.get("batch_size"))
        self._steps, self._last_epoch, self._first_epoch = (
            steps,
            arguments.get("epochs", 1),
            arguments.get("initial_epoch", 0),
        )
        verbose = 0 if cluster.rank else arguments.get("verbose", "auto")
        self.callbacks = without_twins(cluster, given)
        arguments["callbacks"] = Callbacks(
            self,
            self.callbacks,
            add_progbar=verbose != 0,
            verbose=verbose,
            epochs=self._last_epoch,
            steps=steps,
            model=self.model,
        )
        if isinstance(data, tf.data.Dataset):
            arguments["shuffle"] = False  # or Keras warns that it cannot shuffle it
        try:
            with self.keeper.keeping(self, data, steps) if self.keeper else contextlib.nullcontext():
                return stock(**arguments)
        except DistampError as error:
            # A step knows only an example's place in its batch.
            if str(error).endswith(HOLDS_NAN) and self.epochs and self.epochs.bad_example:
                raise DistampError(f"{self.epochs.bad_example} {HOLDS_NAN}") from None
            raise
        finally:
            self.keeper = None
            trainer.set_initial_epoch(self.model, None)
            if self.epochs:
                self.epochs.is_in_step = False

    def evaluate(self, stock: Stock, *positional: Any, **options: Any) -> Any:
        """Only a shard is evaluated by all ranks, so `if rank == 0: model.evaluate(x, y)` cannot hang."""
        call = inspect.signature(stock).bind(*positional, **options)
        epochs = epochs_of(call.arguments.get("x"))
        self._is_evaluating, self._test_step = True, None
        self._may_be_shared = trainer.is_validation(options) and not epochs
        if epochs:
            self._share_evaluation(epochs.has_padding_weights)
            if init().rank > 0:
                call.arguments["verbose"] = 0
        try:
            return stock(*call.args, **call.kwargs)
        finally:
            self._is_evaluating, self._test_step = False, None

    def load_weights(self, stock: Stock, *positional: Any, **options: Any) -> Any:
        """Keras would leave out the state of an optimizer that has not taken a step yet."""
        optimizer = self.model.optimizer
        if isinstance(optimizer, DistributedOptimizer) and self.model.built and self._has_stock_step:
            optimizer.add_variables(self.model.trainable_weights, [self.model])
        return stock(*positional, **options)

    def make_train_function(self, stock: Stock, force: bool = False) -> None:
        self.model.train_function = self._train

    def make_test_function(self, stock: Stock, force: bool = False) -> None:
        if force or self.model.test_function is None:
            stock(force=True)
            self._test_alone, self.model.test_function = self.model.test_function, self._test

    def end_pass(self, stock: Stock, logs: Any) -> Any:
        """Keras calls this after an epoch's last batch, and after an evaluation's."""
        if self._test_step:
            logs = self._test_step.end(logs)
        elif not self._is_evaluating:
            self._end_training_pass()
            logs = self.step.reported if self.step and self.step.reported else logs
        return stock(logs)

    def before_training(self) -> None:
        for optimizer in optimizers_of(self.model).values():  # a callback of rank 0 alone may build it to load a file
            optimizer.builds_alone = True
        if self.epochs:
            self.epochs.next_epoch = max(self._first_epoch, *init().gather(self.epochs.next_epoch))
            self.epochs.is_in_step = True

    def begin_training(self) -> None:
        """A callback of rank 0 may have restored a later epoch."""
        cluster, model = init(), self.model
        if self.keeper:
            self.keeper.resume()
        restored = cluster.gather(trainer.initial_epoch(model))[0]
        trainer.set_initial_epoch(model, restored)
        if self.epochs and restored and not self.keeper:
            self.epochs.next_epoch = max(self.epochs.next_epoch, restored)
        if self._steps and not (self.keeper and self.keeper.has_resumed):
            self._require_a_rate((self._last_epoch - (restored or self._first_epoch)), self._steps)

    def begin_epoch(self, epoch: int) -> None:
        if self.keeper:
            self.keeper.begin_epoch(epoch)

    def is_passing_over(self) -> bool:
        return bool(self.keeper and self.keeper.batches_to_pass_over)

    def end_batch(self) -> None:
        if self.keeper and self._has_updated:
            updates, self._untold_updates = self._untold_updates, 0
            self.keeper.after_updates(updates)

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        with watchdog.patiently():
            yield
        watchdog.arrive()
        self.model.stop_training = any(init().gather(bool(self.model.stop_training)))

    @contextlib.contextmanager
    def ending_training(self) -> Iterator[None]:
        """A callback may put the best weights back, and all ranks may go on to read what rank 0 has written."""
        with watchdog.patiently():
            yield
        replicas.make_equal(init(), self.model.weights)
        if self.keeper:
            self.keeper.finish()

    def prepare(self, batch: Any) -> None:
        """Makes the step and all variables, and gives every rank the values of rank 0."""
        model, cluster = self.model, init()
        if self.step is None:
            if self._has_stock_step:
                if not isinstance(model.optimizer, DistributedOptimizer):
                    raise DistampError("model.optimizer would train each rank apart; use distamp.compile(model, ...)")
                trainer.build_for_batch(model, batch)
                with context.activated(context.Context(flags=self.flags)):
                    self.step = StockStep(model, is_padded=self._is_padded)
            else:
                self.step = CustomStep(model, list(optimizers_of(model).values()), cluster, self.flags)
        if not self._ranks_are_equal:
            self.step.trace(batch)
            optimizers = [each for each in optimizers_of(model).values() if each.built]
            replicas.make_equal(cluster, [*model.weights, *(v for each in optimizers for v in each.variables)])
            self._ranks_are_equal = True

    @property
    def _has_stock_step(self) -> bool:
        return type(self.model).train_step is keras.Model.train_step

    def _batches(self, iterator: Iterator[Any]) -> list[Any]:
        """Those of one execution. If there is none, Keras learns of it by the StopIteration."""
        batches = [next(iterator), *itertools.islice(iterator, self.model.steps_per_execution - 1)]
        return tf.nest.map_structure(_as_tensor, batches)

    def _train(self, iterator: Iterator[Any]) -> Any:
        self.has_passed_over, self._has_updated = self.is_passing_over(), False
        if self.has_passed_over:
            return self.keeper.pass_over()
        if self.keeper:
            self.keeper.catch_up(iterator)
        for batch in self._batches(iterator):
            if not self._data_is_checked and isinstance(iterator, tf.data.Iterator):
                self._data_is_checked = True
                if fit_data.is_on_all_ranks(init(), batch):
                    raise DistampError(
                        "every rank has the same batches, and would train on all examples; "
                        "pass distamp.shard(examples, batch_size) to fit"
                    )
            self.prepare(batch)
            if self.keeper:
                self.keeper.before_batch()
            self._has_updated = bool(self.step(batch))
            self._updates += self._has_updated
            self._untold_updates += self._has_updated
            if self._has_updated and self._updates % CHECK_EVERY == 0:
                self._require_progress()
        return self.step.reported

    def _test(self, iterator: Iterator[Any]) -> Any:
        if not (self._test_step or (self._is_evaluating and self._may_be_shared)):
            watchdog.arrive()
            return self._test_alone(iterator)
        first = next(iterator)
        if self._may_be_shared:  # validation data of the user's own, which may be whole on each rank or in parts
            self._may_be_shared = False
            if init().size == 1 or fit_data.is_on_all_ranks(init(), tf.nest.map_structure(_as_tensor, first)):
                with watchdog.patiently():
                    return self._test_alone(itertools.chain([first], iterator))
            self._share_evaluation(is_padded=False, is_even=False)
        assert self._test_step
        for batch in self._batches(itertools.chain([first], iterator)):
            logs = self._test_step(batch)
        return logs

    def _share_evaluation(self, is_padded: bool, is_even: bool = True) -> None:
        key = (is_padded, is_even)
        if key not in self._test_steps:
            self._test_steps[key] = TestStep(self.model, init(), is_padded=is_padded, is_even=is_even)
        self._test_step = self._test_steps[key]

    def _end_training_pass(self) -> None:
        cluster = init()
        # A rank that has more batches meets these flags in its next update, and would then wait for ever.
        watchdog.arrive()
        if self.flags.exchange(["out_of_data"])["out_of_data"] < cluster.size:
            raise DistampError(
                "this rank has ended its epoch while others have not; all need the same number of batches, "
                "which distamp.shard gives them, and a callback must stop all of them or none"
            )
        if self.step and self.step.flush():
            self._has_updated, self._untold_updates = True, self._untold_updates + 1
            self.end_batch()
        self._require_progress()
        replicas.require_equal(cluster, self.model.weights, self._updates)

    def _require_progress(self) -> None:
        for optimizer in optimizers_of(self.model).values():
            optimizer.require_progress()

    def _require_a_rate(self, epochs: int, steps: int) -> None:
        for optimizer in optimizers_of(self.model).values():
            schedule = rate_setting(optimizer.inner_optimizer)
            if isinstance(schedule, Schedule):
                updates = max(init().gather(int(optimizer.iterations.numpy()))) + epochs * -(
                    -steps // optimizer.accumulate
                )
                wasted = schedule.updates_wasted(updates)
                if wasted > self._last_epoch:
                    raise DistampError(
                        f"fit would make {updates} updates, but the plan's learning rate is 0 after {schedule.steps}; "
                        f'give distamp.plan duration="{self._last_epoch} epochs", and fit\'s examples and batch'
                    )
                if wasted > updates / 10:  # each epoch's short last batch has added up
                    schedule.steps += wasted


def _length_of(data: Any, batch_size: int | None) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        if trainer.are_arrays(data):
            return -(-len(tf.nest.flatten(data)[0]) // (batch_size or fit_data.KERAS_BATCH_SIZE))
        return len(data)
    return None


def _as_tensor(value: Any) -> Any:
    """Keras's data adapters turn None into an empty Optional, and `train_on_batch` passes arrays."""
    if isinstance(value, tf.experimental.Optional) or value is None:
        return None
    return value if tf.is_tensor(value) else tf.convert_to_tensor(value)


def _swap_statistics(model: keras.Model) -> None:
    for live, average in (pair for optimizer in optimizers_of(model).values() for pair in optimizer.statistics.pairs):
        value = live.value.read_value()
        live.assign(average)
        average.assign(value)


trainer.delegate(fit_of)
trainer.after_ema_swaps(_swap_statistics)
