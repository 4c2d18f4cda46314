"""Every case of reference/fdgan.json: what the authors' code computes from known weights and inputs."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import onecard
from onecard.data.reid.poses import Pose, profiles
from onecard.models.fdgan.network import FDGAN
from onecard.tasks.fdgan.samples import pose_maps
from tests import fingerprint
from tests.fdgan.files import write_four_files
from tests.helpers import assert_summary, engine_step, reference, task_for

REFERENCE = reference("fdgan")
CASES = REFERENCE["cases"]
LOSSES = {
    "G_v": "verification",
    "G_r": "reconstruction",
    "G_sp": "same_pose",
    "G_gan_Di": "fool_id",
    "G_gan_Dp": "fool_pd",
    "D_i": "d_id_loss",
    "D_p": "d_pd_loss",
    "G_total": "loss",
}


def uniform(name, shape, low=-2, high=2):
    return fingerprint.uniform(name, shape, 0, low, high)


@pytest.fixture(scope="module")
def weights():
    return fingerprint.weights(REFERENCE["shapes"], 0, REFERENCE["gain"])


@pytest.mark.full
@torch.no_grad()
def test_forward_from_the_authors_four_files(weights):
    write_four_files(weights, "theirs", "100")
    model = onecard.load_model("fdgan_stage3_1gpu", "theirs").double()
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == REFERENCE["shapes"]
    counts = {name: sum(each.numel() for each in part.parameters()) for name, part in model.named_children()}
    assert counts == REFERENCE["parameters_by_network"]

    origin, pose = uniform("origin1", [2, 3, 256, 128]), uniform("posemap1", [2, 18, 256, 128], 0, 1)
    fake = model(origin, pose, uniform("noise", [2, 256]))
    judged = model.net_Di(origin, fake)[2]
    seen = {"features": model.embed(origin), "fake": fake, "fake_difference": fake[0] - fake[1]}
    seen |= {"Di_fake": judged, "Dp_fake": model.net_Dp(pose, fake)}
    for key, expected in CASES["eval_forward"]["outputs"].items():
        assert_summary(seen[key], expected, name=key)


@pytest.mark.parametrize("sigma", [4, 5, 6])
def test_pose_maps(sigma):
    case = CASES["pose_maps"]
    Path("pose.txt").write_text("".join(f"{row} {column}\n" for row, column in case["file_lines"]))
    landmarks = Pose(Path("pose.txt")).landmarks((100, 45), (256, 128))
    np.testing.assert_array_equal(landmarks, case["scaled"])
    rows, columns = map(torch.from_numpy, profiles(landmarks, (256, 128), sigma))
    assert_summary(pose_maps({"pose_rows": rows, "pose_columns": columns}), case["outputs"][f"sigma{sigma}"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "pairs", "replicas"),
    [("stage2_one_replica", 2, 1), ("stage3_one_replica", 2, 1), ("stage3_two_replicas", 4, 2)],
)
def test_training_step_through_the_engine(weights, monkeypatch, name, pairs, replicas):
    case, task = CASES[name], task_for(f"fdgan_{name[:6]}_1gpu", f"batch.replicas={replicas}", "model.dropout=0")
    model = task.build_model().double()
    model.load_state_dict(weights)
    same = torch.tensor([1, 0] * (pairs // 2))

    def both(stem, channels, low, high, shared):
        first, second = (uniform(f"{stem}{i}", [pairs, channels, 256, 128], low, high) for i in (1, 2))
        return torch.stack([first, torch.where(same[:, None, None, None] * shared == 1, first, second)], 1)

    inputs = {"origins": both("origin", 3, -2, 2, 0), "targets": both("target", 3, -2, 2, 1), "same": same}
    inputs |= {"maps": both("posemap", 18, 0, 1, 1), "noise": uniform("noise", [pairs, 256])}
    monkeypatch.setattr("onecard.tasks.fdgan.task.pose_maps", lambda inputs: inputs["maps"])  # noise, not Gaussians
    task.draws = lambda rng: {"id_real": 0.8, "id_drawn": 0.1, "pd_real": 0.8, "pd_drawn": 0.1}
    calls = defaultdict(list)
    for method in ("redraw", "judge_identity", "judge_pose"):

        def watched(*arguments, real=getattr(FDGAN, method), seen=calls[method], **keywords):  # noqa: B008
            result = real(*arguments, **keywords)
            seen.extend(each.detach().transpose(0, 1) for each in ([result] if torch.is_tensor(result) else result))
            return result

        monkeypatch.setattr(FDGAN, method, watched)
    model.net_E.embed_model.register_forward_hook(lambda _, __, logits: calls["logits"].append(logits.detach()))

    metrics, gradients = engine_step(task, model, inputs)

    outputs = {"features": calls["redraw"][-2], "fake": calls["redraw"][-1], "verification_logits": calls["logits"][0]}
    for judge, seen in (("Di", calls["judge_identity"]), ("Dp", calls["judge_pose"])):
        outputs |= dict(zip((f"{judge}_real", f"{judge}_fake", f"{judge}_fake_after_update"), seen, strict=True))
    for key, expected in case["outputs"].items():
        assert_summary(outputs[key], expected, name=key)
    assert {theirs: metrics[ours] for theirs, ours in LOSSES.items()} == pytest.approx(case["losses"], rel=1e-9)
    for key, expected in case["gradients"].items():
        assert_summary(gradients[key], expected, name=key)
    for key, expected in case["running_means"].items():
        assert_summary(model.get_buffer(key), expected, name=key)
    assert any(key.startswith("net_E.") for key in gradients) == name.startswith("stage3")
    assert (model.net_G.en_avg[2].num_batches_tracked, model.net_Dp.model[9].num_batches_tracked) == (1, 3)
