import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onecard.data.reid import ranking
from onecard.data.reid.metrics import Labels, evaluate, match_ranks, query_scores
from onecard.data.reid.ranking import rank
from onecard.models.reid.network import VerificationHead
from onecard.planner.counter import Counter
from onecard.tasks.reid.samples import SearchRole
from onecard.tasks.reid.scoring import summarise


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1), st.integers(0, 99))
def test_match_ranks_are_those_of_the_filtered_list(gallery, seed):
    order = np.random.default_rng(seed).permutation(len(gallery))
    kept = [gallery[i] for i in order if gallery[i] != (0, 1)]
    expected = [place for place, (identity, _) in enumerate(kept, 1) if identity == 0]
    assert match_ranks(order, 0, 1, Labels(*np.array(gallery).T)).tolist() == expected


def test_both_kinds_of_average_precision_by_hand():
    expected = {"map": (1 / 2 + 2 / 5) / 2, "map_trapezoid": (0 + 1 / 2 + 1 / 4 + 2 / 5) / 4}
    assert query_scores(np.array([2, 5])) == pytest.approx(expected | {"rank1": 0, "rank5": 1, "rank10": 1})


def test_blocks_bound_the_memory_and_change_no_order(monkeypatch):
    query, gallery = torch.randn(2, 400, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = torch.cdist(query, gallery).argsort(1).numpy()
    monkeypatch.setattr(ranking, "BLOCK_CELLS", 7 * 400)
    with Counter() as counter:
        assert [(ours.by_distance == row).all() for ours, row in zip(rank(query, gallery), expected, strict=True)] == [
            True
        ] * 400
    assert counter.peak < 400 * 400 * 8 / 5


def test_distances_stay_accurate_far_from_the_origin():
    query, gallery = 100 + 0.1 * torch.randn(2, 20, 2048, generator=torch.Generator().manual_seed(0))
    expected = (query[:, None].double() - gallery).square().sum(2)
    np.testing.assert_allclose([each.distances for each in rank(query, gallery)], expected, rtol=1e-3)


def test_a_gallery_shorter_than_the_cascade_and_the_ranks():
    rankings = rank(torch.zeros(1, 1), torch.tensor([[1.0], [2.0]]), lambda _, found: -found[:, 0], depth=100)
    query, gallery = Labels(np.array([7]), np.array([0])), Labels(np.array([8, 7]), np.array([1, 1]))
    scores = evaluate(rankings, query, gallery, cascade=True)
    assert [scores[key] for key in ("map", "rank1", "rank10", "cascade_map", "cascade_rank1")] == [50, 0, 100, 100, 100]


def test_the_cascade_still_orders_pairs_whose_softmax_has_saturated():
    head = VerificationHead(1).eval()
    head.classifier.weight.data = torch.tensor([[-100.0], [100.0]])
    (result,) = rank(torch.zeros(1, 1), torch.tensor([[2.0], [3.0], [4.0]]), head.dissimilarity, depth=3)
    assert result.by_cascade.tolist() == [2, 1, 0]


def test_features_that_are_not_finite_get_no_score(caplog):
    records = [(SearchRole(i, 0, i, True, True), np.array([value], np.float32)) for i, value in enumerate([1, np.nan])]
    assert math.isnan(summarise(records, VerificationHead(1), 0, single_shot=False)["map"])
    assert "not finite" in caplog.text
