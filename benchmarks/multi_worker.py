"""A peer: tf.distribute.MultiWorkerMirroredStrategy with a custom loop, since Keras 3's fit does not run under it."""

import tensorflow as tf

import keras_peer
import workloads

trial = workloads.Trial.from_command_line()
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model, optimizer = keras_peer.model_and_optimizer(trial)
    optimizer.build(model.trainable_weights)
batches = iter(
    strategy.distribute_datasets_from_function(
        lambda share: keras_peer.batches(trial.workload, trial.data, share.input_pipeline_id, share.num_input_pipelines)
    )
)


def on_a_replica(x, y):
    with tf.GradientTape() as tape:
        loss = keras_peer.loss_of(model, x, y) / strategy.num_replicas_in_sync
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss


step = tf.function(lambda iterator: strategy.experimental_local_results(strategy.run(on_a_replica, next(iterator))))
trial.time(lambda: step(batches)[0].numpy(), strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync)
