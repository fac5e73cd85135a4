"""Reads the step that a GPU would run, for anything that would make it wait for the host."""

import dataclasses
import gc

import keras
import pytest
import tensorflow as tf

import distamp
from distamp.batch import Batch
from distamp.cluster.flags import Flags
from distamp.config import load_config
from distamp.data.augment import DRAWS
from distamp.step import buckets, train_step
from distamp.step.context import Context, activated
from distamp.step.update import Update
from launching import ROOT
from specs import build

RANKS = [2]
CONTROL_FLOW = {"If", "StatelessIf", "While", "StatelessWhile", "Case", "StatelessCase", "Switch", "Merge"}
HOST_OPS = {"Assert", "CheckNumerics", "PrintV2", "PyFunc", "EagerPyFunc", "Where", "Unique", "DynamicPartition"}


def nodes_of(graph):
    """Each node with whether XLA compiles it."""
    graph = graph.as_graph_def()
    found = [(node, False) for node in graph.node]
    for inner in graph.library.function:
        found += [(node, inner.attr["_XlaMustCompile"].b) for node in inner.node_def]
    return found


def waits_of(nodes):
    def is_int32_variable(node):
        return node.op.endswith("VariableOp") and node.attr["dtype"].type == tf.int32.as_datatype_enum

    return {node.op for node, _ in nodes if node.op in CONTROL_FLOW | HOST_OPS or is_int32_variable(node)}


def make_step(cluster, overrides, **options):
    """The nodes of a step without accumulation, and of one with it."""
    augment = "data.augment=[flip, crop, cutout, mixup, cutmix]"
    config = load_config(
        ROOT / "configs/quickstart.yaml", [augment, "train.ema=0.9", "task.ignore_label=9", *overrides]
    )
    distamp.set_precision("fp16")
    model, task = build((8, 8, 1), 10, name="cnn", dropout=0.1), distamp.build_task(config.task)
    batch = Batch(tf.zeros((4, 8, 8, 1), tf.uint8), tf.zeros(4, tf.int64), draws=tf.zeros((4, DRAWS)))

    def loss(batch):
        batch = distamp.augment(batch, config.data.augment)
        outputs = model(batch.inputs, training=True)
        return task.loss(outputs, batch.targets), task.metrics(outputs, batch.targets)

    def step_for(accumulate):
        plan = distamp.plan(examples=1000, learning_rate=0.1, accumulate=accumulate, scaling="none")
        with activated(Context(config, plan, flags=Flags(cluster))):
            optimizer = distamp.DistributedOptimizer(distamp.build_optimizer(config.optimizer, plan))
            step = distamp.TrainStep(model, optimizer, loss, **options)
        step.trace(batch)
        return step

    whole, accumulating = step_for(1), step_for(2)
    update = accumulating._update_from_sums(accumulating._sent).trace().graph
    return nodes_of(whole.graph), nodes_of(accumulating.graph) + nodes_of(update)


@pytest.mark.parametrize(
    ("name", "schedule", "xla"),
    [("sgd", "step", None), ("lamb", "cosine", None), ("adamw", "polynomial", False), ("lars", "inverse_time", False)],
)
def test_nothing_in_a_gpus_step_waits_for_the_host(cluster, monkeypatch, name, schedule, xla):
    monkeypatch.setattr(train_step, "init", lambda: dataclasses.replace(cluster, on_gpu=True))
    overrides = [f"optimizer={{name: {name}, clip_norm: 1, weight_decay: 0.1}}", f"schedule.name={schedule}"]
    whole, accumulating = make_step(cluster, overrides, xla=xla)
    assert waits_of(whole) == waits_of(accumulating) == set()

    exchanged = {node.name: (node.attr["T"].type, in_xla) for node, in_xla in whole if node.op.startswith("Horovod")}
    half, single, double = (dtype.as_datatype_enum for dtype in (tf.float16, tf.float32, tf.float64))
    # The flags, and without XLA the divisor; the state; the gradients.
    types = [*[single] * (1 if xla is None else 2), double, half]
    assert sorted(exchanged.values()) == [(dtype, False) for dtype in types]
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
    monkeypatch.setattr(buckets.Buckets.__init__, "__defaults__", (40,))
    variables = [keras.Variable(tf.zeros(shape)) for shape in [(3, 5), (), (64,), (16,), (7,)]]
    optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD(1.0))
    gradients = [tf.fill(v.shape, (index + 1.0) * (cluster.rank + 1)) for index, v in enumerate(variables)]
    apply = tf.function(lambda: optimizer.apply(gradients, variables))
    apply()
    assert sum(node.op == "HorovodAllreduce" for node, _ in nodes_of(apply.get_concrete_function().graph)) == 4
    for index, variable in enumerate(variables):
        assert variable.numpy() == pytest.approx(-(index + 1) * (cluster.size + 1) / 2)


def test_nothing_reads_a_deferred_sum_before_the_gpu_has_waited_for_it(cluster, monkeypatch):
    monkeypatch.setattr(buckets.Buckets.__init__, "__defaults__", (8,))
    variables, optimizer = [keras.Variable(tf.zeros(8)) for _ in range(3)], keras.optimizers.SGD()
    update = Update(dataclasses.replace(cluster, on_gpu=True), optimizer, variables, accumulate=1)
    graph = tf.function(update.exchange).get_concrete_function([tf.TensorSpec([8])] * 4).graph
    sums = [op for op in graph.get_operations() if op.type == "HorovodAllreduce"]
    deferred = {op for op in sums if op.name.endswith("_deferred")}
    awaited = set(sums) - deferred
    assert len(deferred) == len(awaited) == 2
    assert all(deferred <= set(op.control_inputs) for op in awaited)
    assert all(awaited <= set(reader.control_inputs) for op in deferred for reader in op.outputs[0].consumers())


def test_an_earlier_model_may_be_freed_while_a_step_is_traced():
    def make():
        model = build((8, 8, 1), 10, name="cnn")
        optimizer = distamp.DistributedOptimizer(keras.optimizers.SGD())
        return distamp.TrainStep(model, optimizer, lambda x: tf.reduce_mean(model(x, training=True)), xla=True)

    def free_it_and_send(*arguments):
        earlier.clear()
        gc.collect()
        return send(*arguments)

    earlier, step = [make()], make()
    send, step._update.send = step._update.send, free_it_and_send
    step.trace(tf.zeros((2, 8, 8, 1)))
    assert any(op.type == "HorovodAllreduce" for op in step.graph.get_operations())
