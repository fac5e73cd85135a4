"""`distamp.main`: from the command line to a run of the user's training function."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from distamp.cluster import native_log
from distamp.cluster.failure import end_job_on_error
from distamp.cluster.interruptions import Interruptions
from distamp.cluster.job import Job, supervise
from distamp.cluster.launch import init, set_switches
from distamp.config import Command, Config, parse_command_line
from distamp.data import DataSet, describe_data, preload
from distamp.data.sources.presets import load_keras_hub
from distamp.errors import Stopped
from distamp.scaling import make_plan

if TYPE_CHECKING:
    from distamp.run.run import Run

QUICKSTART = Path("configs", "quickstart.yaml")


def main(
    train: Callable[["Run"], None], config_class: type[Config] = Config, default: str | Path | None = None
) -> None:
    """Calls `train` on every rank, and again when an elastic job's workers change.

    `default` is the config file for a command line that names none. Otherwise that is the quickstart.
    """
    end_job_on_error()
    beside_the_script = Path(sys.argv[0]).parent / QUICKSTART
    default = default or (
        beside_the_script if beside_the_script.exists() else Path(__file__).parent / "template" / QUICKSTART
    )
    execute(train, parse_command_line(Path(default), config_class))


def execute(train: Callable[["Run"], None], command: Command) -> None:
    config = command.config
    interruptions = Interruptions(config.cluster.time_limit)
    preload(config)
    if command.dry_run:
        with contextlib.suppress(Stopped):
            train(_DryRun(command))  # type: ignore[arg-type]
        return
    is_profiled = any(hook.name == "profiler" for hook in config.hooks)
    set_switches(autotune=config.train.autotune, deterministic=config.train.deterministic, timeline=is_profiled)
    if config.data.paired_preset():
        # It brings ops of its own, and TensorFlow can crash if those load while the watchdog's thread runs an op.
        load_keras_hub()
    supervise(lambda job: _run(train, job, command), config.cluster.timeout, interruptions)


def _run(train: Callable[["Run"], None], job: Job, command: Command) -> None:
    # These load TensorFlow, which a config error should not have to wait for.
    from distamp import hooks
    from distamp.run.run import Run
    from distamp.step.context import activated

    listeners = hooks.build_hooks(command.config.hooks)
    if job.cluster.rank == 0:
        listeners += [hooks.Results(), hooks.TensorBoard(), hooks.Console()]
    else:
        listeners.append(hooks.AveragesForResults())
    run = Run(job, command, listeners)
    with activated(run.context), contextlib.suppress(Stopped):
        run.train_with(train)


class _DryRun:
    """Lets the training function go as far as its plan."""

    def __init__(self, command: Command) -> None:
        self.config, self._ranks = command.config, command.ranks

    @property
    def cluster(self) -> Any:
        return init()

    def track(self, **things: Any) -> None:
        pass

    def plan(self, examples: int) -> NoReturn:
        plan = make_plan(self.config, ranks=self._ranks, examples=examples)
        in_use = [data for data in DataSet.all_in_use() if len(data.train) == examples]
        print(plan, *(line for data in in_use for line in describe_data(data)), sep="\n", flush=True)
        if in_use and "model" in self.config.model_fields_set:  # otherwise the fork makes a model of its own
            native_log.import_tensorflow()
            from distamp.run.memory_estimate import describe_memory

            print(*describe_memory(self.config, in_use[0], plan), sep="\n")
        raise Stopped
