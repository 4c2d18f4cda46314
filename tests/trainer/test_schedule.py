import pytest

from onecard.config.schema import OptimConfig
from onecard.trainer.schedule import History, LRSchedule


def factors(epochs, **optim):
    schedule = LRSchedule(OptimConfig(**optim), epochs, 1, History())
    return [schedule.factor(epoch) for epoch in range(epochs)]


def test_step_drops_after_the_milestone():
    assert factors(300, milestones=[200]) == [1] * 200 + [0.1] * 100


def test_linear():
    assert factors(4, schedule="linear") == [1, 0.75, 0.5, 0.25]
    assert factors(5, schedule="linear", milestones=[2]) == [1, 1, 0.75, 0.5, 0.25]


def test_rollback_scales_the_best_model_s_rate_and_gives_up():
    schedule = LRSchedule(OptimConfig(schedule="rollback", gamma=0.6), 1000, 1, History())
    assert [schedule.observe(score) for score in (5, 6, 6, 4)] == [False, False, True, False]
    seen = []
    while not schedule.gave_up:
        seen.append(schedule.factor(0) if schedule.observe(9) else None)
    assert seen[::2] == [None] * 5
    assert seen[1::2] == [*(pytest.approx(0.6 * 0.6**power) for power in (1, 2, 3, 4)), None]
