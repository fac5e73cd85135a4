"""Trains a model on any number of ranks. This is the file to fork.

python train.py [CONFIG.yaml] [key=value ...]
horovodrun -np 8 python train.py configs/fashion_mnist.yaml
python train.py --dry-run --ranks 512
"""

from pathlib import Path

import distamp
from distamp.cluster.failure import end_job_on_error
from distamp.cluster.interruptions import Interruptions
from distamp.cluster.job import Job, supervise
from distamp.cluster.launch import set_switches
from distamp.config import Command, Config, parse_command_line
from distamp.data import DataSet, load_data
from distamp.scaling import Plan, make_plan

QUICKSTART = Path(__file__).parent / "configs" / "quickstart.yaml"


def main() -> None:
    end_job_on_error()
    command = parse_command_line(QUICKSTART)
    config = command.config
    interruptions = Interruptions(config.cluster.time_limit)
    data = load_data(config.data)
    if command.dry_run:
        print(plan_for(config, data, command.ranks))
    else:
        is_profiled = any(hook.name == "profiler" for hook in config.hooks)
        set_switches(autotune=config.train.autotune, deterministic=config.train.deterministic, timeline=is_profiled)
        supervise(lambda job: train(job, command, data), config.cluster.timeout, interruptions)


def plan_for(config: Config, data: DataSet, ranks: int) -> Plan:
    """The global batch that these ranks make, and the learning rate and steps that follow from it."""
    duration, warmup = config.train.duration, config.schedule.warmup
    return make_plan(config.batch, config.optimizer, duration, warmup, ranks=ranks, examples=len(data.train))


def train(job: Job, command: Command, data: DataSet) -> None:
    # These load TensorFlow, which a config error or a dry run should not have to wait for.
    from distamp import hooks, models, tasks, training
    from distamp.data.pipeline import Feed, Share
    from distamp.optim.optimizers import build_optimizer
    from distamp.optim.schedules import build_schedule
    from distamp.precision.modes import configure_precision

    # The run directory: a checkpoint in it decides where the plan, the data and the weights go on from.
    cluster, config = job.cluster, command.config
    storage = training.open_storage(job, command, data.fingerprint())
    plan = storage.continue_plan(plan_for(config, data, cluster.size))

    # The model: plain Keras, with fp32 weights and half-precision arithmetic.
    precision = configure_precision(config.precision)
    model = models.build_model(config.model, data.input_shape, data.num_outputs, seed=config.seed)
    if config.train.sync_batch_norm:
        models.synchronize_batch_norm(model)
    objective = training.Objective(model, tasks.build_task(config.task), config.data.augment)

    # The optimizer and the step: scale the loss, average the gradients, then update or skip.
    inner = build_optimizer(config.optimizer, build_schedule(config.schedule, plan), config.train.ema)
    optimizer = distamp.DistributedOptimizer(inner, precision.loss_scale, precision.wire, plan.accumulate)
    how = {"xla": config.train.xla, "eager": config.train.eager, "topics": training.TOPICS, "timed": True}
    step = distamp.TrainStep(model, optimizer, objective.training_loss, **how)

    # The hooks: the user's on every rank, the files and the console on rank 0.
    listeners = hooks.build_hooks(config.hooks)
    if cluster.rank == 0:
        listeners += [hooks.Results(precision.mode, data), hooks.TensorBoard(), hooks.Console(precision, xla=step.xla)]
    run = training.Run(cluster, plan, model, optimizer, storage.directory, storage.progress)
    storage.restore(run, step, listeners, precision=str(precision), init_from=config.init_from)

    # The data: each rank reads its own slice of every global batch, ahead of time and onto its device.
    share = Share(cluster.rank, cluster.size, plan.per_rank)
    feed = Feed(data, config.data.augment, share, cluster.device, cluster.threads)
    evaluate = training.Evaluation(job, objective, feed.evaluation(), step)
    job.watchdog.expect_progress()
    if command.eval_only:
        hooks.print_evaluation(run, evaluate())
    elif command.benchmark:
        training.benchmark(job, plan, step, precision, feed.training(seed=config.seed, batches=2**40))
    else:
        remaining = (plan.steps - run.step) * plan.accumulate
        batches = feed.training(seed=config.seed, start=run.progress.examples, batches=remaining)
        every = {"log": config.log.every, "eval": config.eval.every, "checkpoint": config.checkpoint.every}
        keep = config.checkpoint.keep
        training.Loop(job, run, step, evaluate, listeners, precision=precision, every=every, keep=keep).train(batches)


if __name__ == "__main__":
    main()
