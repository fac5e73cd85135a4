import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from distamp.data.sampler import Sampler, Share


@given(st.integers(1, 300), st.integers(1, 9), st.integers(1, 17), st.integers(0, 2**32 - 1))
@example(262_145, 3, 1000, 0)
@example(1_048_577, 3, 1000, 0)
def test_any_rank_count_reads_one_stream_in_which_each_epoch_is_a_permutation(examples, ranks, batch_size, seed):
    steps = -(-2 * examples // (ranks * batch_size))
    shares = [
        Sampler(examples, seed).indices(Share(rank, ranks, batch_size).positions(0, steps)) for rank in range(ranks)
    ]
    stream = np.concatenate(shares, axis=1).ravel()
    np.testing.assert_array_equal(stream, Sampler(examples, seed).indices(np.arange(len(stream))))
    for epoch in stream[: 2 * examples].reshape(2, examples):
        np.testing.assert_array_equal(np.sort(epoch), np.arange(examples))


def test_draws_are_uniform_and_independent():
    positions = np.arange(20_000)
    draws = np.hstack(
        [
            Sampler(10, 0).uniform(positions, 3),
            Sampler(10, 1).uniform(positions, 1),
            Sampler(10, 0).uniform(positions + 1, 1),
        ]
    )
    assert draws.min() >= 0 and draws.max() < 1
    np.testing.assert_allclose(np.quantile(draws, [0.1, 0.5, 0.9], axis=0).T, [[0.1, 0.5, 0.9]] * 5, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(5), atol=0.03)
