"""What share of one rank's step is in oneDNN's matrix products and convolutions, by TensorFlow's profiler.

taskset -c 0 python benchmarks/matrix_share.py [--precision bf16] WORKLOAD ...
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import distamp
from workloads import WORKLOADS, Trial

STEPS = 10
_MATRIX_KERNEL = re.compile(r":\w*(MatMul|Conv2[dD]|Einsum)\w*$")


def measure(name, precision):
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    import keras_peer

    workload = WORKLOADS[name]
    model, optimizer = keras_peer.model_and_optimizer(Trial(name, precision, None, None, []))
    step = distamp.TrainStep(model, distamp.DistributedOptimizer(optimizer), lambda xy: keras_peer.loss_of(model, *xy))
    is_text = workload.data == "text"
    x = np.random.randint(128, size=(workload.batch, *workload.shape), dtype=np.int64 if is_text else np.uint8)
    batch = tf.constant(x), tf.constant(x if is_text else np.random.randint(2, size=len(x)))
    step(batch)
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            started = time.perf_counter()
            for _ in range(STEPS):
                step(batch)
            seconds = time.perf_counter() - started
        space = xplane_pb2.XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    events = [(plane, event) for plane in space.planes for line in plane.lines for event in line.events]
    in_matrices = sum(e.duration_ps for p, e in events if _MATRIX_KERNEL.search(p.event_metadata[e.metadata_id].name))
    print(f"{name}: {in_matrices / 1e12 / seconds:.0%} of {1000 * seconds / STEPS:.1f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    options = parser.parse_args()
    distamp.init()
    for name in options.workloads:
        measure(name, options.precision)
