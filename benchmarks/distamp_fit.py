"""distamp as a library: stock Keras AdamW under `model.fit`."""

import pkgutil
import time

import distamp
import workloads

cluster = distamp.init()

import keras  # noqa: E402

workload, precision, (x, y), folder = workloads.from_command_line()
distamp.set_precision(precision)
model = pkgutil.resolve_name(workload.model)(workload.shape, 10)
optimizer = keras.optimizers.AdamW(workloads.LEARNING_RATE, workloads.WEIGHT_DECAY)
optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
distamp.compile(model, optimizer, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))

batches = distamp.shard((x.astype("float32") / 255, y), workload.batch).repeat()
model.fit(batches, steps_per_epoch=1, verbose=0)
started = time.perf_counter()
model.fit(batches, steps_per_epoch=workload.steps, verbose=0)
if cluster.rank == 0:
    workloads.report(folder, workload.steps * workload.batch * cluster.size, time.perf_counter() - started)
