import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from distamp.data.sampler import Sampler, Shard, uniform


@given(
    st.integers(1, 300),
    st.integers(1, 9),
    st.integers(1, 17),
    st.integers(0, 2**32 - 1),
    st.sampled_from([1, 1, 7, 128, 999]),
)
@example(255, 1, 9, 0, 1)
@example(250, 1, 9, 3, 249)
@example(262_145, 3, 1000, 0, 1)
@example(1_048_577, 3, 1000, 0, 1)
def test_any_rank_count_reads_one_stream_in_which_each_epoch_is_a_permutation(examples, ranks, batch_size, seed, block):
    steps = -(-2 * examples // (ranks * batch_size))
    shares = [
        Sampler(examples, seed, block).indices(Shard(rank, ranks, batch_size).positions(0, steps))
        for rank in range(ranks)
    ]
    stream = np.concatenate(shares, axis=1).ravel()
    np.testing.assert_array_equal(stream, Sampler(examples, seed, block).indices(np.arange(len(stream))))
    for epoch in stream[: 2 * examples].reshape(2, examples):
        np.testing.assert_array_equal(np.sort(epoch), np.arange(examples))


def test_the_order_is_numpys_own_or_keeps_blocks_together():
    expected = np.random.RandomState([5, 1]).permutation(70_000)
    np.testing.assert_array_equal(Sampler(70_000, 5).indices(np.arange(70_000, 140_000)), expected)
    epochs = Sampler(10_000, 5, block=100).indices(np.arange(20_000)).reshape(2, -1)
    assert all(90 < (np.diff(epoch) != 1).sum() <= 101 for epoch in epochs)
    assert epochs[0, 0] % 100 != epochs[1, 0] % 100


def test_draws_are_uniform_and_independent():
    positions = np.arange(20_000)
    draws = np.hstack(
        [
            uniform(Sampler(10, 0).seeds(positions), 3),
            uniform(Sampler(10, 1).seeds(positions), 1),
            uniform(Sampler(10, 0).seeds(positions + 1), 1),
        ]
    )
    assert draws.min() >= 0 and draws.max() < 1
    np.testing.assert_allclose(np.quantile(draws, [0.1, 0.5, 0.9], axis=0).T, [[0.1, 0.5, 0.9]] * 5, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(5), atol=0.03)
