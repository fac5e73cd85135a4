"""What a run's weights and optimizer will take on each rank, for `--dry-run`."""

import math

import keras
import tensorflow as tf

from distamp.cluster import native_log
from distamp.config import Config
from distamp.data import DataSet
from distamp.models import build_model
from distamp.scaling import Plan
from distamp.step.optimizers import build_optimizer

_PROBE = (256, 256)


def describe_memory(config: Config, data: DataSet, plan: Plan) -> list[str]:
    with native_log.captured():  # without a driver, TensorFlow logs an error that is none
        tf.config.list_physical_devices("GPU")
    with tf.device("/CPU:0"):
        model = build_model(config.model, data, pretrained=False)
        # One small variable shows how many numbers the optimizer keeps for each weight.
        optimizer = build_optimizer(config.optimizer.model_copy(update={"groups": []}), plan)
        optimizer.build([keras.Variable(tf.zeros(_PROBE), name="kernel")])
    slots = round(_bytes_of(optimizer.variables) / (4 * math.prod(_PROBE))) + bool(config.train.ema)
    trained = _bytes_of(model.trainable_weights)
    parts = {
        "weights": _bytes_of(model.weights),
        "gradients": trained * (2 if plan.accumulate > 1 else 1),
        "optimizer state": trained * slots / (plan.ranks if config.optimizer.shard else 1),
    }
    sizes = ", ".join(f"{_with_unit(size)} of {name}" for name, size in parts.items())
    return [
        f"model          {config.model.name}, {model.count_params():,} parameters",
        f"memory a rank  {_with_unit(sum(parts.values()))} and the activations: {sizes}",
    ]


def _bytes_of(variables: list[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in variables)


def _with_unit(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
