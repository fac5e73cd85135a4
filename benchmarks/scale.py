"""Looks beyond the hardware at hand: projects efficiency on up to 1,024 GPUs, and simulates their fp16 sum.

python benchmarks/scale.py [--tflops 100] [--gbits 100]
"""

import argparse
import functools

import numpy as np

import distamp
from step_export import full_size_step
from workloads import FULL_SIZE

RANKS = (8, 64, 256, 1024)
HOP_SECONDS = 5e-6


def ring_seconds(buckets, ranks, bits_a_second):
    """Each bucket goes round twice, in `ranks` parts: once to be summed, and once to be shared."""
    return sum(2 * (ranks - 1) * (HOP_SECONDS + 8 * size / ranks / bits_a_second) for size in buckets)


def step_seconds(compute, buckets, ranks, bits_a_second):
    """`buckets` are pairs of a size and the share of the compute that precedes it. The link sends one at a time."""
    link_is_free = 0.0
    for size, share in sorted(buckets, key=lambda bucket: bucket[1]):
        link_is_free = max(link_is_free, share * compute) + ring_seconds([size], ranks, bits_a_second)
    return max(link_is_free, compute)


def project(tflops, gbits):
    """A bucket leaves when the stage that fills it ends, and a stage's time follows from its matrix work."""
    import tensorflow as tf

    from distamp.data.augment import DRAWS
    from distamp.internals.graphs import functions_of
    from distamp.internals.stages import in_stages
    from distamp.run.matrix_work import matrix_work
    from distamp.step.dataflow import ancestors

    def flops_before(bucket):
        graphs = (graph for op in ancestors(bucket) for graph, _ in functions_of(op))
        return sum(work.flops for graph in graphs for work in matrix_work(graph))

    print(f"| model | batch | buckets | MB | compute, ms | {' | '.join(f'{n:,} GPUs' for n in RANKS)} |")
    for name, (shape, _, batch) in FULL_SIZE.items():
        step, is_text = full_size_step(name, "fp16", batch), name == "gpt"
        inputs = tf.TensorSpec((batch, *shape), tf.int64 if is_text else tf.uint8)
        targets = tf.TensorSpec(inputs.shape if is_text else [batch], tf.int64)
        sending = tf.function(functools.partial(in_stages, step._send_batch), autograph=False)
        trace = sending.get_concrete_function(distamp.Batch(inputs, targets, draws=tf.TensorSpec((batch, DRAWS))))
        sizes = [bucket.shape[0] * bucket.dtype.size for bucket in trace.outputs]
        flops = [flops_before(bucket) for bucket in trace.outputs[:-1]]
        buckets = list(zip(sizes, [*(each / max(flops) for each in flops), 1], strict=True))  # the logs' is last
        compute = max(flops) / (tflops * 1e12)
        shares = (f"{compute / step_seconds(compute, buckets, n, gbits * 1e9):.0%}" for n in RANKS)
        figures = (f"{n:.0f}" for n in (batch, len(buckets), sum(sizes) / 1e6, 1000 * compute))
        print("|", " | ".join([name, *figures, *shares]), "|", flush=True)


def simulate_the_sum(ranks=1024, batch=32):
    """Real gradients of the quickstart's CNN, added one after another in fp16 as a ring adds them."""
    import keras
    import tensorflow as tf

    from distamp.data.idx import load_idx
    from distamp.models import BUILT_INS

    distamp.set_precision("fp32")
    keras.utils.set_random_seed(0)
    data, model, random = load_idx().train, BUILT_INS["cnn"]((28, 28, 1), 10), np.random.RandomState(0)
    x, y = data.inputs / np.float32(255), data.targets
    model.compile(keras.optimizers.SGD(0.0125, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    @tf.function
    def gradient(x, y):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True))
        return tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, model.trainable_weights)], axis=0)

    for stage, epochs in (("untrained", 0), ("trained", 4)):
        model.fit(x, y, batch, epochs, verbose=0)
        gradients = np.stack([gradient(x[rows], y[rows]) for rows in random.randint(len(x), size=(ranks, batch))])
        exact = gradients.mean(axis=0, dtype=np.float64)
        errors = {}
        for scale in (2**15, 128, 1):
            total = np.zeros(len(exact), np.float16)
            for own in gradients:
                total += np.float16(own * (scale / ranks))
            errors[scale] = np.linalg.norm(np.float64(total) / scale - exact) / np.linalg.norm(exact)
        noise = np.sqrt(gradients.var(axis=0).sum() / ranks) / np.linalg.norm(exact)
        print(
            f"{stage}: sampling noise {noise:.1%}; fp16's error", *(f"{e:.2%} at scale {s}," for s, e in errors.items())
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflops", type=float, default=100, help="what a GPU sustains, as --benchmark prints it")
    parser.add_argument("--gbits", type=float, default=100, help="of the ring's slowest link, as the doctor prints it")
    options = parser.parse_args()
    distamp.init()
    project(options.tflops, options.gbits)
    simulate_the_sum()
