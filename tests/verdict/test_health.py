"""A run that is going wrong says so, and a healthy one says nothing."""

import itertools

import numpy as np
import pytest
import torch

from onecard.config.schema import Config
from onecard.tasks.reid.review import _chance_precision
from onecard.trainer.health import Watch, judge_validation, score_warnings
from onecard.trainer.task.review import Guess, Review
from tests.gscnn.files import write_folder
from tests.helpers import task_for
from tests.points import Points, config_for
from tests.standin import CONFIG
from tests.verdict.reviews import reviewed

STEPS = np.arange(800)


def first_warning(caplog, losses, weights=None, warmup=0):
    config = Config(weights=weights)
    config.optim.warmup_steps = warmup
    watch = Watch(Points(config), "loss", {})
    caplog.clear()
    for step, loss in enumerate(losses, 1):
        watch.after_step(step, {"loss": loss}, step == len(losses))
    assert len(caplog.messages) <= 1
    return "".join(caplog.messages)


@pytest.mark.parametrize(
    ("curve", "noise"),
    [
        (0.1 + np.exp(-STEPS / 3), 0.1),  # it has converged almost at once
        (np.exp(-STEPS / 1000), 0.6),  # a batch of one
        (6.9 - STEPS / 2000, 0.002),  # a thousand classes, from scratch
        (-1 - STEPS / 500, 0.05),
        (0 * STEPS, 0),
    ],
)
def test_a_healthy_loss_raises_no_alarm(caplog, curve, noise):
    for seed in range(20):
        assert not first_warning(caplog, curve * np.random.default_rng(seed).lognormal(0, noise, len(curve)))


def test_a_level_or_rising_loss_is_named_early_but_not_in_a_short_run_or_its_warm_up(caplog):
    level, rising = 0.69 * np.random.default_rng(0).lognormal(0, 0.05, len(STEPS)), 1 + STEPS / 20
    level[40] = np.nan
    assert "After 100 steps, the training loss is not falling" in first_warning(caplog, level)
    assert "After 400 steps" in first_warning(caplog, level, warmup=300)
    assert not first_warning(caplog, level[:99])
    assert not first_warning(caplog, level, weights="trained.pt")
    assert "After 100 steps, the training loss has risen" in first_warning(caplog, rising, weights="trained.pt")


class Guessing(Points):
    def start_review(self, model, samples):
        review = Review(self, model, samples)
        review.constant_guess = lambda: Guess("the commoner class", "accuracy", 0.7, "max")
        return review


@pytest.mark.full
def test_a_run_says_so_across_a_resume_and_a_healthy_one_and_a_gan_do_not(cli):
    train = ("train", *config_for(Guessing), "train.epochs=25", "train.val_every=25")
    assert "After " not in cli(*train, "out=healthy").err
    assert "After " not in cli(*train, "optim.lr=1e-12", "train.max_steps=70", "out=stuck").err
    said = cli(*train, "optim.lr=1e-12", "--resume", "out=stuck").err
    assert "After 100 steps, the training loss is not falling" in said
    assert "no better than the commoner class (0.7)" in said
    gan = ("train", "--config", CONFIG, "task=tests.standin:Adversarial", "train.epochs=34", "train.validate=false")
    assert "After " not in cli(*gan, "optim.lr=1e-12").err


def test_a_constant_class_is_no_better_than_itself_and_the_others_are_never_predicted(caplog):
    write_folder("root", 4, values=(0, 1, 1, 2, 255))
    task = task_for("gscnn_1gpu", "data.name=folder", "data.root=root", "model.classes=[sky,road,car,bus]")
    review, metrics = reviewed(task, lambda inputs: (torch.ones(1, *inputs["truth"][0].shape).long(),) * 2)
    assert review.constant_guess().value == pytest.approx(metrics["miou"])
    guess, classes = score_warnings(review, metrics)
    assert "no better than predicting road everywhere" in guess
    assert "never predicted: sky, car." in classes
    for step, total, count in ((99, 99, 0), (100, 5000, 1), (1250, 5000, 2), (2000, 10**6, 2)):
        caplog.clear()
        judge_validation(review, metrics, step, total)
        assert len(caplog.messages) == count
    assert not list(
        score_warnings(*reviewed(task, lambda inputs: (torch.tensor(inputs["truth"][0]).clip(0)[None],) * 2))
    )


def test_the_best_constant_disparity_scores_what_the_review_says():
    task = task_for("psmnet_1gpu", "data.name=sample")

    def constant(pixels):
        return reviewed(task, lambda inputs: torch.full_like(inputs["left"][:, :1], pixels * 512 / 741))

    review, metrics = constant(5)
    guess = review.constant_guess()
    assert guess.value == pytest.approx(14.8, abs=0.1)  # as the sample's note says
    assert review.by_sample().values[0] == pytest.approx(metrics["epe"])
    assert constant(float(guess.what.split()[3]))[1]["epe"] == pytest.approx(guess.value, rel=0.005)


def test_the_best_constant_alpha_scores_what_the_review_says():
    task = task_for("dim_1gpu", "data.name=sample")
    review, metrics = reviewed(task, lambda inputs: torch.full_like(inputs["input"][:, 0], 0.9))
    guess = review.constant_guess()
    alpha = float(guess.what.split()[3])
    best = reviewed(task, lambda inputs: torch.full_like(inputs["input"][:, 0], alpha))[1]
    assert metrics["sad"] > best["sad"] == pytest.approx(guess.value, rel=0.005)
    assert np.mean([*review.by_sample().values.values()]) == pytest.approx(metrics["sad"])


def test_masks_that_never_move_score_what_the_review_says():
    task = task_for("dmmnet_1gpu", "data.name=sample")
    task.config.data.crop = list(task.videos["val"][0].ids(next(iter(task.videos["val"][0].frames))).shape)
    review, metrics = reviewed(task, lambda inputs: (inputs["first_masks"], None, None))
    assert 0 < metrics["j"] == pytest.approx(review.constant_guess().value)
    assert "repeating each object's first mask" in next(score_warnings(review, metrics))


@pytest.mark.parametrize(("matches", "images"), [(1, 1), (1, 6), (3, 7), (4, 4)])
def test_chance_precision_is_the_mean_over_all_orders(matches, images):
    places = np.array(list(itertools.combinations(range(1, images + 1), matches)))
    assert _chance_precision(matches, images) == pytest.approx((np.arange(1, matches + 1) / places).mean())
