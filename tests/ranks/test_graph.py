"""Reads the step that a GPU would run, for anything that would make it wait for the host."""

import dataclasses

import pytest
import tensorflow as tf

import distamp
from distamp.config import load_config
from distamp.data.augment import DRAWS
from distamp.models import build_model
from distamp.optim import buckets
from distamp.optim.optimizers import build_optimizer
from distamp.optim.schedules import build_schedule
from distamp.tasks import build_task
from distamp.training import step as step_module
from distamp.training.objective import Objective
from launching import ROOT

CONTROL_FLOW = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase", "Switch", "Merge"}
HOST_OPS = {"Assert", "CheckNumerics", "PrintV2", "PyFunc", "EagerPyFunc", "Where", "Unique", "DynamicPartition"}


def nodes_of(function, *arguments):
    """Each node with whether XLA compiles it."""
    graph = getattr(function, "function", function).get_concrete_function(*arguments).graph.as_graph_def()
    found = [(node, False) for node in graph.node]
    for inner in graph.library.function:
        found += [(node, inner.attr["_XlaMustCompile"].b) for node in inner.node_def]
    return found


def waits_of(nodes):
    def is_int32_variable(node):
        return node.op.endswith("VariableOp") and node.attr["dtype"].type == tf.int32.as_datatype_enum

    return {node.op for node, _ in nodes if node.op in CONTROL_FLOW | HOST_OPS or is_int32_variable(node)}


def make_step(cluster, overrides, **options):
    config = load_config(
        ROOT / "configs/quickstart.yaml",
        ["data.augment=[flip, crop, cutout, mixup, cutmix]", "model.dropout=0.1", *overrides],
    )
    distamp.set_precision("fp16")
    model = build_model(config.model, (8, 8, 1), 10)
    schedule = build_schedule(config.schedule, distamp.plan(examples=1000, learning_rate=0.1))
    optimizer = distamp.DistributedOptimizer(build_optimizer(config.optimizer, schedule, ema=0.9), accumulate=2)
    objective = Objective(model, build_task(config.task), config.data.augment)
    step = distamp.TrainStep(model, optimizer, objective.training_loss, topics=["stop"], **options)
    batch = (tf.zeros((4, 8, 8, 1), tf.uint8), tf.zeros(4, tf.int64), tf.zeros((4, DRAWS)))
    step._full_batch = 4
    return nodes_of(step.update_from_batch, batch), nodes_of(step.hold, batch) + nodes_of(step.update_from_held)


@pytest.mark.parametrize(
    ("name", "schedule", "xla"),
    [("sgd", "step", None), ("lamb", "cosine", None), ("adamw", "polynomial", False), ("lars", "inverse_time", False)],
)
def test_nothing_in_a_gpus_step_waits_for_the_host(cluster, monkeypatch, name, schedule, xla):
    monkeypatch.setattr(step_module, "init", lambda: dataclasses.replace(cluster, on_gpu=True))
    overrides = [f"optimizer={{name: {name}, clip_norm: 1, weight_decay: 0.1}}", f"schedule.name={schedule}"]
    whole, accumulating = make_step(cluster, overrides, xla=xla)
    assert waits_of(whole) == waits_of(accumulating) == set()

    exchanged = {node.name: (node.attr["T"].type, in_xla) for node, in_xla in whole if node.op.startswith("Horovod")}
    half, single = tf.float16.as_datatype_enum, tf.float32.as_datatype_enum
    assert sorted(exchanged.values()) == [(single, False), (single, False), (half, False)]  # votes, state, gradients
    assert {in_xla for node, in_xla in whole if node.op == "Conv2D"} == {xla is None}


def test_the_cpu_step_has_fused_kernels_and_a_branch_that_the_reader_finds(cluster):
    whole, _ = make_step(cluster, ["optimizer.name=adamw"])
    assert {"FusedBatchNormV3", "FusedBatchNormGradV3", "ResourceApplyAdam"} <= {node.op for node, _ in whole}
    assert waits_of(whole) == {"If"}


def test_fused_layers_have_an_off_switch(cluster, monkeypatch):
    monkeypatch.setenv("DISTAMP_FUSE_LAYERS", "0")
    whole, _ = make_step(cluster, [])
    assert "FusedBatchNormV3" not in {node.op for node, _ in whole}


def test_many_buckets_give_the_average(cluster, monkeypatch):
    import keras

    monkeypatch.setattr(buckets.Buckets.__init__, "__defaults__", (40,))
    variables = [keras.Variable(tf.zeros(shape)) for shape in [(3, 5), (), (64,), (16,), (7,)]]
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0))
    gradients = [tf.fill(v.shape, (index + 1.0) * (cluster.rank + 1)) for index, v in enumerate(variables)]
    apply = tf.function(lambda: optimizer.apply(gradients, variables))
    apply()
    assert sum(node.op == "HorovodAllreduce" for node, _ in nodes_of(apply)) == 4
    for index, variable in enumerate(variables):
        assert variable.numpy() == pytest.approx(-(index + 1) * (cluster.size + 1) / 2)
