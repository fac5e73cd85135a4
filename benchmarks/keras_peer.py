"""What the TensorFlow peers share: stock Keras, and a tf.data pipeline as its guide advises."""

import pkgutil

import keras
import tensorflow as tf

import workloads

POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def model_and_optimizer(trial, build=None):
    keras.config.set_dtype_policy(POLICIES[trial.precision])
    model = (build or pkgutil.resolve_name(trial.workload.model))(trial.workload.shape, trial.workload.classes)
    optimizer = keras.optimizers.AdamW(workloads.LEARNING_RATE, workloads.WEIGHT_DECAY)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return model, optimizer


def to_floats(x):
    return tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x


def loss_of(model, x, y):
    logits = tf.cast(model(to_floats(x), training=True), tf.float32)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))


def batches(workload, path, rank=0, ranks=1, fused=True, scaled=False):
    """`fused` decodes only the crop, as TensorFlow's own ImageNet example does."""

    def prepare(x, y):
        if "resized_crop" in workload.augment:
            content = tf.io.read_file(x)
            corner, sides, _ = tf.image.sample_distorted_bounding_box(
                tf.image.extract_jpeg_shape(content),
                tf.zeros([1, 0, 4]),
                min_object_covered=0,
                area_range=(0.08, 1),
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            window = tf.concat([corner[:2], sides[:2]], axis=0)
            if fused:
                x = tf.io.decode_and_crop_jpeg(content, window, 3)
            else:
                x = tf.image.crop_to_bounding_box(tf.io.decode_jpeg(content, 3), *tf.unstack(window))
            x = tf.cast(tf.image.resize(x, workload.shape[:2]), tf.uint8)
        if "crop" in workload.augment:
            x = tf.image.random_crop(tf.pad(x, [(4, 4), (4, 4), (0, 0)]), workload.shape)
        return tf.image.random_flip_left_right(x), y

    examples = tf.data.Dataset.from_tensor_slices(workloads.read_data(workload, path))
    examples = examples.shard(ranks, rank).shuffle(workloads.EXAMPLES).repeat()
    if workload.augment:
        examples = examples.map(prepare, tf.config.threading.get_intra_op_parallelism_threads() or 2)
    options = tf.data.Options()
    options.autotune.enabled = False  # its thread only costs time here
    batched = examples.batch(workload.batch, drop_remainder=True)
    return (batched.map(lambda x, y: (to_floats(x), y)) if scaled else batched).prefetch(2).with_options(options)
