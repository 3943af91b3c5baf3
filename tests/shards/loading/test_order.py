"""The order of samples, with no data and no cluster."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cbm_shards.hashed_rng import uniform
from cbm_shards.loading.order import EpochPlan, rank_share, shuffled_order, stream_count


def plan(sizes, batch_size, seed=0, epoch=0):
    streams = stream_count(64, len(sizes), batch_size)
    return EpochPlan(shuffled_order(sizes, streams, seed, epoch), batch_size, streams)


def global_batches(epoch_plan):
    return [epoch_plan.global_batch(step) for step in range(-(-len(epoch_plan.order) // epoch_plan.batch_size))]


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=90), st.integers(1, 100), st.integers(1, 70), st.integers(0, 9)
)
def test_each_sample_comes_once_and_ranks_divide_each_batch_evenly(sizes, batch_size, ranks, epoch):
    batches = global_batches(plan(sizes, batch_size, epoch=epoch))
    assert sorted(np.concatenate(batches)) == list(range(sum(sizes)))
    assert all(len(batch) == batch_size for batch in batches[:-1])
    for batch in (batches[0], batches[-1]):
        shares = [rank_share(batch, rank, ranks) for rank in range(ranks)]
        assert np.array_equal(np.concatenate(shares), batch)
        assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1


@pytest.mark.parametrize("nodes", [8, 64])
def test_nodes_touch_about_their_share_of_1024_shards(nodes):
    sizes = np.random.default_rng(0).integers(90, 110, 1024)
    shard_of = np.repeat(np.arange(1024), sizes)
    batches = global_batches(plan(sizes, 256))
    for node in range(nodes):
        touched = np.unique(shard_of[np.concatenate([rank_share(batch, node, nodes) for batch in batches])])
        assert 0.9 * 1024 / nodes <= len(touched) <= 1.25 * 1024 / nodes + 4


def test_a_stream_reads_from_a_few_shards_at_a_time():
    stream = plan([100] * 1024, 256).order[5::64] // 100
    assert max(len(set(stream[start : start + 20])) for start in range(len(stream))) <= 4


def test_even_class_sorted_shards_give_well_mixed_batches():
    classes = np.repeat(np.arange(128), 800)  # 8 whole shards each
    distinct = [len(set(classes[batch])) for batch in global_batches(plan([100] * 1024, 256))]
    assert min(distinct) >= 40  # read in shard order, a batch would hold 4 at most


def test_the_order_changes_with_seed_and_epoch_alone():
    first, again, *others = (plan([30] * 7, 16, *key).order for key in [(0, 0), (0, 0), (0, 1), (1, 0)])
    assert np.array_equal(first, again)
    assert all((first == other).mean() < 0.1 for other in others)


def test_draws_are_splitmix64():
    """Stored runs resume by these draws, so they may never change. The oracle uses Python's own integers."""

    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert mix(0) == 0xE220A8397B1DCDAF  # the generator's published first output
    assert uniform("", 7, [0, 5]).tolist() == [(mix(mix(7) ^ key) >> 11) / 2**53 for key in (0, 5)]
