"""Trains a model on any number of ranks. This is the file to fork.

python train.py [CONFIG.yaml] [key=value ...]
horovodrun -np 8 python train.py configs/fashion_mnist.yaml
python train.py --dry-run --ranks 512
"""

from pathlib import Path

import distamp
from distamp.cluster.failure import end_job_on_error
from distamp.config import Command, Config, parse_command_line, to_yaml
from distamp.data import DataSet, load_data
from distamp.scaling import Plan, make_plan

QUICKSTART = Path(__file__).parent / "configs" / "quickstart.yaml"


def main() -> None:
    end_job_on_error()
    command = parse_command_line(QUICKSTART)
    data = load_data(command.config.data)
    if command.dry_run:
        print(plan_for(command.config, data, command.ranks))
    else:
        train(command, data)


def plan_for(config: Config, data: DataSet, ranks: int) -> Plan:
    """The global batch that these ranks make, and the learning rate and steps that follow from it."""
    duration, warmup = config.train.duration, config.schedule.warmup
    return make_plan(config.batch, config.optimizer, duration, warmup, ranks=ranks, examples=len(data.train))


def train(command: Command, data: DataSet) -> None:
    cluster = distamp.init()  # one process a GPU

    # These load TensorFlow, which a config error or a dry run should not have to wait for.
    import keras
    import tensorflow as tf

    from distamp.cluster.replicas import require_same
    from distamp.cluster.votes import Votes
    from distamp.data.pipeline import evaluation_batches, training_batches
    from distamp.data.sampler import Share
    from distamp.hooks import Console, Results, build_hooks
    from distamp.models import build_model
    from distamp.optim.optimizers import build_optimizer
    from distamp.optim.schedules import build_schedule
    from distamp.precision.modes import configure_precision
    from distamp.tasks import build_task
    from distamp.training import run_directory
    from distamp.training.evaluation import Evaluation
    from distamp.training.loop import TOPICS, Loop
    from distamp.training.objective import Objective
    from distamp.training.run import Run

    config = command.config
    require_same(cluster, "config", config)
    require_same(cluster, "data set", data.fingerprint())
    plan = plan_for(config, data, cluster.size)

    # The model: plain Keras, with fp32 weights and half-precision arithmetic.
    precision = configure_precision(config.precision)
    keras.utils.set_random_seed(config.seed)
    model = build_model(config.model, data.input_shape, data.num_outputs)
    tf.random.set_seed(config.seed * cluster.size + cluster.rank)  # for layers that draw outside Keras
    objective = Objective(model, build_task(config.task), config.data.augment)

    # The optimizer and the step: scale the loss, average the gradients, update or skip.
    inner = build_optimizer(config.optimizer, build_schedule(config.schedule, plan), config.train.ema)
    optimizer = distamp.DistributedOptimizer(inner, precision.loss_scale, precision.wire, plan.accumulate)
    votes = Votes(cluster, TOPICS)
    step = distamp.TrainStep(
        model, optimizer, objective.training_loss, xla=config.train.xla, eager=config.train.eager, votes=votes
    )

    # The hooks: the user's on every rank, the console and the files on rank 0.
    hooks = build_hooks(config.hooks)
    directory = ""
    if cluster.rank == 0:
        directory = str(run_directory.create(config.run_dir, command.config_name))
        setting = f"{precision}, on {'GPUs' if cluster.on_gpu else 'CPUs'}{' with XLA' * step.xla}"
        hooks += [Results(to_yaml(config), precision.mode), Console(setting)]
    run = Run(cluster, plan, model, optimizer, Path(cluster.gather(directory)[0]), config.seed)

    # The data: each rank reads its own slice of every global batch, ahead of time and onto its device.
    share = Share(cluster.rank, cluster.size, plan.per_rank)
    batches = training_batches(
        data.train, share, seed=config.seed, batches=plan.steps * plan.accumulate, device=cluster.device
    )
    evaluate = Evaluation(cluster, objective, evaluation_batches(data.test, share, device=cluster.device), step)

    Loop(run, step, votes, evaluate, hooks, {"log": config.log.every, "eval": config.eval.every}).train(batches)


if __name__ == "__main__":
    main()
