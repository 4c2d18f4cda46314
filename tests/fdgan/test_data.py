import json
from pathlib import Path

import numpy as np
import pytest
import torch

from onecard.data.images import denormalise, write_image
from onecard.data.reid.poses import Pose, read_keypoints
from onecard.data.seeds import Seeds
from onecard.messages import UserError
from onecard.tasks.fdgan.samples import pose_maps
from tests.fdgan.files import TINY, write_pose, write_posed
from tests.helpers import task_for
from tests.reid.files import write_folders, write_open_reid

SIZE = (32, 16)


def task_on(root, *settings):
    return task_for("fdgan_stage2_1gpu", *TINY, "data.name=folder", f"data.root={root}", *settings)


def coco_person(**more):
    """Point k is at x = k / 2 and y = k + 1. The left ear is not seen."""
    return {"keypoints": [number for k in range(17) for number in (k / 2, k + 1, 2 * (k != 3))]} | more


def test_the_authors_layout_is_read():
    write_open_reid("root")
    points = {
        image.name: write_pose(f"root/poses/{image.stem}.txt", seed)
        for seed, image in enumerate(Path("root/images").iterdir())
    }
    poses = task_for("fdgan_stage2_1gpu", "data.root=root").poses
    assert len(poses) == 6
    for shot, pose in poses.items():
        np.testing.assert_array_equal(pose.landmarks(SIZE, (256, 128)), 8 * points[shot.path.name])


def test_a_missing_point_stays_missing_in_a_large_image():
    Path("pose.txt").write_text("-1 -1\r\n" + "400,200\r\n" * 17 + "\r\n", encoding="utf-16")
    assert Pose(Path("pose.txt")).landmarks((1024, 512), (256, 128))[:2].tolist() == [[-1, -1], [100, 50]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("1 2\n" * 17, "18 lines"), ("a b\n" * 18, "18 lines"), ("nan 1\n" * 18, "18 lines"), ("3 30\n" * 18, "outside")],
)
def test_a_broken_pose_file_is_named(text, message):
    Path("pose.txt").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        Pose(Path("pose.txt")).landmarks(SIZE, SIZE)
    assert "pose.txt" in str(error.value)


@pytest.mark.parametrize("as_results", [False, True])
def test_coco_keypoints_are_reordered_and_given_a_neck(as_results):
    people = [coco_person(image_id="a.png" if as_results else 7)]
    people.append(people[0] | {"keypoints": [1, 1, 0.2] * 17})  # a bystander
    content = people if as_results else {"images": [{"id": 7, "file_name": "a.png"}], "annotations": people}
    Path("poses.json").write_text(json.dumps(content))
    rows, columns = read_keypoints(Path("poses.json"))["a.png"].landmarks(SIZE, (64, 32)).T
    # Nose, neck; right arm, left arm; right leg, left leg; right and left eye, and ear.
    assert rows.tolist() == [2, 13, 14, 18, 22, 12, 16, 20, 26, 30, 34, 24, 28, 32, 6, 4, 10, -1]
    assert columns[:3].tolist() == [0, 5, 6]


@pytest.mark.parametrize("content", [{"persons": []}, [{"image_id": 1, "keypoints": [1, 2, 3]}], [3], 5])
def test_other_json_is_refused_by_name(content):
    Path("poses.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"poses\.json does not hold COCO"):
        read_keypoints(Path("poses.json"))


def test_poses_may_be_one_json_file_that_misses_some_images(caplog):
    write_folders("mine", ["ann", "bo", "cy"])
    names = ["ann/a.png", "ann/b.png", "bo/a.png"]
    Path("found.json").write_text(json.dumps([coco_person(image_id=name) for name in names]))
    task = task_on("mine", "poses.source=found.json", "data.val_fraction=0")
    assert sorted(shot.path for shot in task.poses) == [Path("mine", name) for name in names]
    task.train_set()
    assert "6 image(s) have no pose" in caplog.text
    assert "left out: cy" in caplog.text


def test_absent_and_ambiguous_poses_are_explained():
    write_folders("mine", ["ann", "bo", "cy"])
    with pytest.raises(UserError, match=r"Expected: poses/NAME\.txt"):
        task_on("mine").train_set()
    write_pose("mine/poses/a.txt")
    with pytest.raises(UserError, match="would share one pose"):
        task_on("mine", "data.val_fraction=0").train_set()


def test_a_target_is_another_picture_of_the_person_and_is_flipped_with_its_pose():
    for person in range(3):
        for row, name in ((4, "a"), (24, "b")):  # a spot of the person's own colour, on which all landmarks lie
            picture = np.zeros((*SIZE, 3), np.uint8)
            picture[row - 2 : row + 2, 1:5, person] = 255
            write_image(Path(f"mine/{person}/{name}.png"), picture)
            Path(f"mine/poses/{person}").mkdir(parents=True, exist_ok=True)
            Path(f"mine/poses/{person}/{name}.txt").write_text(f"{row} 3\n" * 18)
    pairs, sides = task_on("mine", "data.val_fraction=0", "data.erasing=none").train_set(), set()

    def spot(image):
        rgb = denormalise(image.numpy())
        return rgb.sum((0, 1)).argmax(), rgb[:128].any()

    for index in range(len(pairs)):
        sample = pairs.sample(index, Seeds(0))
        (person, is_high), (its_person, its_height) = spot(sample["origins"][0]), spot(sample["targets"][0])
        assert (person, is_high) == (its_person, not its_height)
        assert torch.equal(*sample["targets"]) == bool(sample["same"])
        for target, maps in zip(sample["targets"], pose_maps(sample), strict=True):
            row, column = divmod(maps[0].argmax().item(), 128)
            assert (maps.max(), denormalise(target.numpy())[row, column].max()) == (1, 255)
            sides.add(column < 64)
    assert sides == {True, False}


def test_labels_are_smoothed_for_each_discriminator():
    write_posed("mine", 2)
    draws = [task_on("mine").draws(Seeds(seed).rng()) for seed in range(3)]
    assert all(0 <= each["id_drawn"] <= 0.3 < 0.7 <= each["pd_real"] != each["id_real"] for each in draws)
    assert set(task_on("mine", "model.smooth_labels=false").draws(Seeds(0).rng()).values()) == {0, 1}
