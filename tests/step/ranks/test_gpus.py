"""For a machine with two GPUs: `make test-gpus`. Without them these fail, and do not skip."""

import numpy as np
import pytest

import reference
import user_code
from distamp.config.schema import Augment
from distamp.data.sources.synthetic import make_synthetic
from launching import summary_of

RANKS = []  # `make test-gpus` starts these
pytestmark = pytest.mark.gpu


def test_each_rank_has_one_gpu_of_its_own(cluster):
    import tensorflow as tf

    assert len(tf.config.list_logical_devices("GPU")) == 1
    assert len({tuple(hardware) for hardware in cluster.gather(cluster.hardware[:2])}) == cluster.size


def test_batches_arrive_on_the_gpu(cluster):
    from distamp.data.pipeline import Feed, Shard

    feed = Feed(make_synthetic(64, 8, 8, 3, 10), Augment(), Shard(cluster.rank, cluster.size, 4), cluster.device)
    for batch in (*feed.training(seed=0, batches=2), *(batch for batch, _ in feed.evaluation())):
        assert {part.backing_device[-5:] for part in batch if part is not None} == {"GPU:0"}


def test_nccl_sums_fp16_on_the_gpu(cluster):
    import horovod.tensorflow as hvd
    import tensorflow as tf

    with tf.device(cluster.device):
        total = cluster.allreduce(tf.fill([2**20], np.float16(cluster.rank + 1)), "test")
    assert (total.numpy() == cluster.size * (cluster.size + 1) / 2).all()
    assert hvd.nccl_built() and total.backing_device.endswith("GPU:0")


def test_the_default_step_gives_the_answer_of_one_float64_process(train, npz):
    run_dir = train(
        "precision.mode=auto",
        "batch={global: 24, reference: 24}",
        "train.duration=12 steps",
        "schedule={name: constant, warmup: 0}",
        "model.name=user_code:reference_mlp",
        data=npz(reference.examples(101), reference.examples(9)),
    )
    model = user_code.reference_mlp()
    model.load_weights(run_dir / "model.weights.h5")
    history, _ = reference.train(reference.stream(*reference.examples(101), 24, 12), [0.05] * 12)
    assert reference.relative_error(model.get_weights(), history[-1]) < 5e-3
    assert summary_of(run_dir)["half_precision_share"] == 1
