"""Turns a full-size step into the StableHLO programs that XLA would compile on a GPU, for compiled_step.py."""

import contextlib
import math
import re
from unittest import mock

import numpy as np

import distamp
from compiled_step import LOSS_SCALES, make_argument
from workloads import FULL_SIZE

_LARGEST_STORED = 4096
_RATE = 1e-4


def full_size_model(name, mode):
    import keras

    from distamp.models import BUILT_INS

    distamp.set_precision(mode)
    keras.utils.set_random_seed(0)
    return BUILT_INS[name](*FULL_SIZE[name][:2])


def augmented(name, batch):
    from distamp.config.schema import Augment

    return distamp.augment(batch, Augment(flip=name != "gpt"))


def full_size_step(name, mode, batch):
    """The step that train.py makes on a GPU."""
    from distamp.step.optimizers import SGD, AdamW
    from distamp.tasks.classification import Classification
    from distamp.tasks.task import Task

    model, task = full_size_model(name, mode), Task(Classification())

    def loss(batch):
        batch = augmented(name, batch)
        outputs = model(batch.inputs, training=True)
        return task.loss(outputs, batch.targets), task.metrics(outputs, batch.targets)

    inner = AdamW(_RATE, weight_decay=0.1) if name == "gpt" else SGD(_RATE, 0.9, weight_decay=1e-4)
    optimizer = distamp.DistributedOptimizer(inner, LOSS_SCALES[mode] if mode == "fp16" else None)
    step = distamp.TrainStep(model, optimizer, loss, xla=True)
    step._full_batch = batch
    return step


def distamp_step(name, mode, size, is_cut):
    """Maps a batch to its loss and the count of skipped updates, and then the scaled gradients."""
    import tensorflow as tf

    from distamp.internals.stages import in_stages

    step = full_size_step(name, mode, size)

    def receive(buckets):
        loss = step._update.receive(buckets, step._sent.state, step._sent.missing, branchless=True)[3]
        return tf.stack([tf.cast(each, tf.float32) for each in (loss, step.optimizer.skipped_steps)])

    def whole(batch):
        buckets = in_stages(step._send_batch, batch) if is_cut else _compiled(step._send_batch)(batch)
        return _compiled(receive)(buckets), *buckets[:-1]

    return whole


def stock_step(name, mode):
    """The same for a tape with stock Keras, compiled before and after the exchange."""
    import keras
    import tensorflow as tf

    import keras_peer

    model, optimizers = full_size_model(name, mode), keras.optimizers
    inner = optimizers.AdamW(_RATE, 0.1) if name == "gpt" else optimizers.SGD(_RATE, 0.9, weight_decay=1e-4)
    optimizer = optimizers.LossScaleOptimizer(inner, LOSS_SCALES[mode]) if mode == "fp16" else inner
    optimizer.build(model.trainable_weights)

    def backward(batch):
        batch = augmented(name, batch)
        with tf.GradientTape() as tape:
            loss = keras_peer.loss_of(model, batch.inputs, batch.targets)
            scaled = optimizer.scale_loss(loss)
        return loss, [tf.convert_to_tensor(each) for each in tape.gradient(scaled, model.trainable_weights)]

    def update(loss, gradients):
        before = inner.iterations + 1
        optimizer.apply(gradients, model.trainable_weights)
        return tf.stack([loss, tf.cast(before - inner.iterations, tf.float32)])

    def whole(batch):
        loss, gradients = _compiled(backward)(batch)
        return _compiled(update)(loss, gradients), *gradients

    return whole


def export(name, mode, variant, size, with_reference):
    import tensorflow as tf

    from distamp.data.augment import DRAWS
    from distamp.internals import attention, cudnn_attention

    shape, outputs, usual_size = FULL_SIZE[name]
    size, random, is_text = size or usual_size, np.random.RandomState(0), name == "gpt"
    inputs = random.randint(outputs if is_text else 256, size=(size, *shape), dtype=np.int64 if is_text else np.uint8)
    targets = random.randint(outputs, size=inputs.shape if is_text else size)
    specs = [
        describe(array, seed) for seed, array in enumerate([inputs, targets, np.float32(random.rand(size, DRAWS))])
    ]
    arrays = [tf.constant(make_argument(spec)) for spec in specs]

    step = stock_step(name, mode) if variant == "stock" else distamp_step(name, mode, size, variant != "whole")
    function = tf.function(lambda x, y, draws: step(distamp.Batch(x, y, draws=draws)), autograph=False)
    with contextlib.ExitStack() as patches:
        if variant == "stock":  # the plain formula
            patches.enter_context(mock.patch.object(attention, "BLOCK", math.inf))
        if variant == "cudnn":  # it is the replay that proves it
            patches.enter_context(mock.patch.object(cudnn_attention, "can_attend", lambda *_: True))
        trace = function.get_concrete_function(*arrays)

    variables = {id(variable.handle): variable for variable in trace.variables}
    for captured in trace.captured_inputs:
        variable = variables.get(id(captured))
        specs.append(describe(np.asarray(captured if variable is None else variable.numpy())))
        if variable is not None and with_reference:
            variable.assign(make_argument(specs[-1]))
    given = dict(zip((each.name for each in trace.inputs), [*arrays, *trace.captured_inputs], strict=True))
    calls = [op for op in trace.graph.get_operations() if op.type.endswith("PartitionedCall")]
    content = {
        "programs": [_program(call, given) for call in calls],
        "arguments": dict(zip(given, specs, strict=True)),
        "results": [_origin(each) for each in trace.outputs],
        "batch": size,
    }
    if with_reference:
        summary, *gradients = function(*arrays)
        norm = tf.linalg.global_norm([tf.cast(each, tf.float32) for each in gradients]) / LOSS_SCALES[mode]
        content["reference"] = [float(summary[0]), float(norm)]
    return content


def describe(array, seed=0):
    """Variables all have one seed, since the variants capture them in different orders."""
    spec = {"shape": array.shape, "dtype": array.dtype.name, "seed": seed}
    if array.size <= _LARGEST_STORED:
        return spec | {"values": array.ravel().tolist()}
    return spec | ({"std": float(array.std())} if array.dtype.kind == "f" else {"below": int(array.max()) + 1})


def _program(call, given):
    """One compiled call of a trace, with the names of what it takes and gives."""
    import tensorflow as tf

    from distamp.internals import graph_edits

    def again(*operands):
        values = given | {_origin(each): operand for each, operand in zip(tensors, operands, strict=True)}
        return graph_edits.copy(call, [values[_origin(each)] for each in call.inputs]).outputs

    inputs = {_origin(each): each for each in call.inputs}.values()
    tensors, variables = ([each for each in inputs if (each.dtype == tf.resource) == kind] for kind in (False, True))
    names = [_origin(each) for each in [*tensors, *variables]]
    text = _compiled(again).experimental_get_compiler_ir(*map(tf.TensorSpec.from_tensor, tensors))(stage="stablehlo")
    # TensorFlow leaves copies in an older dialect, which JAX's CUDA plug-in refuses.
    text = re.sub(r"mhlo\.copy\b", "stablehlo.convert", text)
    assert not re.search(r'= "?mhlo\.', text), "the program holds an op that is not StableHLO's"
    return {"text": text, "inputs": names, "outputs": [each.name for each in call.outputs]}


def _origin(tensor):
    return _origin(tensor.op.inputs[0]) if tensor.op.type in ("Identity", "EnsureShape") else tensor.name


def _compiled(function):
    import tensorflow as tf

    return tf.function(function, jit_compile=True, autograph=False)
