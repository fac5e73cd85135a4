"""distamp as a library: stock Keras AdamW under `model.fit`, on the peers' own pipeline."""

import distamp
import workloads

cluster = distamp.init()

import keras  # noqa: E402

import keras_peer  # noqa: E402

trial = workloads.Trial.from_command_line()
workload = trial.workload
model, optimizer = keras_peer.model_and_optimizer(trial)
distamp.compile(model, optimizer, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
batches = keras_peer.batches(workload, trial.data, cluster.rank, cluster.size, scaled=True)
clock = workloads.Clock(trial.result, workload.steps)
ticking = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: clock.tick(cluster.rank, workload.batch * cluster.size)
)
model.fit(
    batches, steps_per_epoch=workloads.WARM_UP_STEPS + workload.steps, callbacks=[ticking], shuffle=False, verbose=0
)
