"""Every case of reference/reid.json: what the authors' code computes from known weights and inputs."""

from pathlib import Path

import numpy as np
import pytest
import torch

import onecard
from onecard.data.reid.layouts import market_name
from onecard.data.reid.metrics import RANKS, Labels, evaluate, match_ranks, single_shot_scores
from onecard.data.reid.people import Shot
from onecard.data.reid.protocols import Search
from onecard.data.reid.ranking import rank
from onecard.models.reid.network import DIFFERENT, VerificationHead
from onecard.tasks.reid.samples import Candidates
from onecard.tasks.reid.scoring import summarise
from tests import fingerprint
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("reid")
CASES = REFERENCE["cases"]
NAMES = {"mAP_step": "map", "mAP_trapezoid": "map_trapezoid"} | {f"rank{k}": f"rank{k}" for k in RANKS}


def uniform(name, shape, low=0, high=1):
    return fingerprint.uniform(name, shape, 0, low, high)


@pytest.fixture(scope="module")
def weights():
    return fingerprint.weights(REFERENCE["shapes"], 0, REFERENCE["gain"])


def test_forward_from_a_file_as_the_authors_wrote_it(weights):
    state = {f"module.{key}": value for key, value in weights.items() if "num_batches" not in key}
    torch.save({"state_dict": state}, "model_best.pth.tar", _use_new_zipfile_serialization=False)
    model = onecard.load_model("reid_1gpu", "model_best.pth.tar").double()
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == REFERENCE["shapes"]
    assert sum(parameter.numel() for parameter in model.parameters()) == REFERENCE["parameters"]

    images = [uniform(name, [2, 3, 128, 64], -2, 2) for name in ("first", "second")]
    with torch.no_grad():
        first, second, logits = model(*images)
        assert torch.equal(model.embed(images[0]), first)
    seen = {"features_first": first, "features_second": second, "feature_difference": first - second, "logits": logits}
    for key, expected in CASES["eval_forward"]["outputs"].items():
        assert_summary(seen[key], expected, name=key)


@pytest.mark.parametrize(
    ("name", "replicas"), [pytest.param("train_one_replica", 1, marks=pytest.mark.full), ("train_two_replicas", 2)]
)
def test_training_step_through_the_engine(weights, name, replicas):
    case, task = CASES[name], task_for("reid_1gpu", f"batch.replicas={replicas}")
    model = task.build_model().double()
    model.load_state_dict(weights)
    outputs = []
    model.register_forward_hook(lambda _, inputs, results: outputs.append([each.detach() for each in results]))
    images = {key: uniform(key, [8, 3, 128, 64], -2, 2) for key in ("first", "second")}

    metrics, gradients = engine_step(task, model, images | {"same": torch.tensor([1, 0, 0, 0] * 2)})

    for key, parts in zip(("features_first", "features_second", "logits"), zip(*outputs, strict=True), strict=True):
        assert_summary(torch.cat(parts), case["outputs"][key], name=key)
    assert metrics["loss"] == pytest.approx(case["losses"]["cross_entropy"], rel=1e-9)
    for key, expected in case["gradients"].items():
        assert_summary(gradients[key], expected, name=key)
    state = model.state_dict()
    for key, expected in (case["running_means"] | case["running_vars"] | case["weights_after_step"]).items():
        assert_summary(state[key], expected, name=key)
    assert torch.equal(state["base_model.base.fc.weight"].float(), weights["base_model.base.fc.weight"])
    assert (model.base_model.base.bn1.num_batches_tracked, model.embed_model.bn.num_batches_tracked) == (2, 1)


@pytest.fixture(scope="module")
def case():
    """The features and labels of the queries, and of the gallery without its junk."""
    centres, i, j = uniform("centres", [14, 2048]), np.arange(24), np.arange(130)
    sought, shown, cameras = i % 12 + 1, j % 13 - 1, j // 13 % 3
    query = 0.2 * centres[sought + 1] + uniform("query", [24, 2048])
    gallery = 0.2 * centres[shown + 1] + uniform("gallery", [130, 2048])
    return query, Labels(sought, i // 12), gallery[shown >= 0], Labels(shown[shown >= 0], cameras[shown >= 0])


@pytest.fixture(scope="module")
def head(weights):
    head = VerificationHead(2048)
    head.load_state_dict({key: weights[f"embed_model.{key}"] for key in head.state_dict()})
    return head.double().eval()


def assert_scores(scores, expected, prefix=""):
    assert scores["valid_queries"] == expected["valid_queries"]
    for theirs, ours in NAMES.items():
        assert scores[prefix + ours] == pytest.approx(100 * expected[theirs], rel=1e-9), ours


def scores_as_the_task_computes_them(query, gallery, features, head, depth):
    candidates = Candidates(Search("official", query, gallery), (256, 128))
    by_shot = dict(zip(query + gallery, features.numpy(), strict=True))
    records = [(role, by_shot[shot]) for role, shot in zip(candidates.roles, candidates.shots, strict=True)]
    return summarise(records, head, depth, single_shot=False)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_both_stages_metrics(case, head, dtype):
    def shots(part, labels):
        pairs = enumerate(zip(labels.identities, labels.cameras, strict=True))
        return [Shot(Path(part, str(i)), str(identity), str(camera)) for i, (identity, camera) in pairs]

    query, sought, gallery, shown = case
    own = VerificationHead(2048).to(dtype)
    own.load_state_dict(head.state_dict())
    features = torch.cat([query, gallery]).to(dtype)
    scores = scores_as_the_task_computes_them(shots("query", sought), shots("gallery", shown), features, own, 20)
    assert_scores(scores, CASES["metrics"]["values"])
    assert_scores(scores, CASES["cascade"]["values"], "cascade_")


def test_every_match_is_where_the_all_shots_cmc_has_it(case):
    query, sought, gallery, shown = case
    each = zip(rank(query, gallery), sought.identities, sought.cameras, strict=True)
    ranks = [match_ranks(ranking.by_distance, identity, camera, shown) for ranking, identity, camera in each]
    for k in RANKS:
        ours = np.mean([(found - np.arange(len(found)) <= k).mean() for found in ranks if len(found)])
        assert ours == pytest.approx(CASES["metrics"]["values"]["all_shots_cmc"][f"rank{k}"], rel=1e-12)


def test_single_shot_cmc(case):
    query, sought, gallery, shown = case
    expected, rng = CASES["metrics"]["values"], np.random.default_rng(0)
    once = evaluate(rank(query, gallery), sought, shown, cascade=False, single_shot=True)
    runs = [
        single_shot_scores(ranking.by_distance, identity, camera, shown, rng)
        for ranking, identity, camera in zip(rank(query, gallery), sought.identities, sought.cameras, strict=True)
        if identity != 12
        for _ in range(100)
    ]
    for key, mean in expected["single_shot_cmc_mean"].items():
        spread = expected["single_shot_cmc_std_of_one_run"][key]
        assert once[f"single_shot_{key}"] / 100 == pytest.approx(mean, abs=3 * spread)
        # Both are means of 100 runs, so their difference deviates by 0.14 of one run's spread.
        assert np.mean([run[f"single_shot_{key}"] for run in runs]) == pytest.approx(mean, abs=3 * 0.14 * spread)


@torch.no_grad()
def test_the_cascade_orders_as_the_authors_merged_distances_do(case, head):
    query, _, gallery, _ = case
    rankings = list(rank(query, gallery, head.dissimilarity, 20))
    distances = torch.from_numpy(np.stack([ranking.distances for ranking in rankings]))
    assert_summary(distances, CASES["cascade"]["values"]["first_stage_distances"])
    for feature, row, ranking in zip(query, distances, rankings, strict=True):
        near, far = ranking.by_distance[:20], ranking.by_distance[20:]
        row[near] = head(feature[None], gallery[near]).softmax(1)[:, DIFFERENT]
        row[far] += max(0, row[near].max() + 1 - row[far].min())
        assert row.argsort().tolist() == ranking.by_cascade.tolist()
    assert_summary(distances, CASES["cascade"]["values"]["merged_distances"])


def test_metrics_on_markets_real_names(samples, head):
    def part(name, step):
        rows = (samples / "reid" / "market1501_names" / f"market1501_{name}.csv").read_text().split()
        shots = [Shot(file, *market_name(file.name).values()) for file in (Path(row.partition(",")[2]) for row in rows)]
        centres = uniform("market_centres", [1503, 16])[[int(shot.identity) + 1 for shot in shots]]
        kept = [i for i in range(0, len(shots), step) if shots[i].identity != "-1"]
        return [shots[i] for i in kept], (centres + 0.7 * uniform(f"market_{name}", [len(shots), 16]))[kept]

    (query, sought), (gallery, shown) = part("query", 10), part("test", 1)
    scores = scores_as_the_task_computes_them(query, gallery, torch.cat([sought, shown]), head, 0)
    assert_scores(scores, CASES["metrics_market_names"]["values"])
