import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onecard.config.schema import BatchConfig
from onecard.messages import UserError
from onecard.trainer.replicas import Cutter


@given(st.integers(1, 300), st.integers(1, 9))
def test_batches_are_cut_as_data_parallel_scatters_them(samples, replicas):
    expected = [len(chunk) for chunk in torch.empty(samples).chunk(replicas)]
    assert Cutter(BatchConfig(300, replicas)).replica_sizes(samples) == expected


@given(st.integers(3, 40), st.integers(1, 9), st.integers(1, 3))
def test_joining_loses_no_sample_and_stays_within_the_plan(samples, replicas, smallest):
    cutter = Cutter(BatchConfig(40, replicas), smallest)
    sizes = cutter.replica_sizes(samples)
    assert sum(sizes) == samples
    assert smallest <= min(sizes) <= max(sizes) <= cutter.largest_replica()


def test_a_small_replica_joins_its_neighbour_with_a_notice(caplog):
    assert Cutter(BatchConfig(12, 4), smallest=2).batch_sizes(34) == [12, 12, 10]
    assert "A batch of 10 runs as replicas of [3, 3, 4]" in caplog.text


@pytest.mark.parametrize(
    ("samples", "drop_last", "smallest", "expected"),
    [(30, False, 1, [12, 12, 6]), (30, True, 1, [12, 12]), (25, False, 2, [12, 12]), (5, True, 1, [5])],
)
def test_the_last_batch(samples, drop_last, smallest, expected):
    assert Cutter(BatchConfig(12, 4, drop_last=drop_last), smallest).batch_sizes(samples) == expected


def test_a_batch_too_small_for_batch_norm_is_refused():
    with pytest.raises(UserError, match=r"batch\.size=2 or more"):
        Cutter(BatchConfig(1, 1), smallest=2)
