"""Deep Image Matting's published figures. The two networks here are other people's, so each gets the nearest row."""

from typing import Any

from onecard.trainer.task import Benchmark, Figures

_METRICS = ("sad", "mse", "grad", "conn")


def _paper(method: str, values: tuple[float, ...], when: dict[str, Any]) -> Figures:
    return Figures(
        f"Deep Image Matting {method}",
        dict(zip(_METRICS, values, strict=True)),
        "Xu et al., CVPR 2017, as quoted in the README of open-mmlab/mmagic",
        second_hand=True,
        note="The paper's network is larger than this one: it keeps VGG-16's fc6.",
        when=when,
    )


def _mmagic(stage: int, values: tuple[float, ...]) -> Figures:
    return Figures(
        f"mmagic's stage {stage}",
        dict(zip(_METRICS, values, strict=True)),
        "the README of open-mmlab/mmagic",
        note="It is the best of many tests during training, varies widely by seed, and counts known pixels too.",
        when={"model.variant": "mmagic", "model.stage": stage},
    )


# The default network's released 66.8 is left out: its code lays the test set's foregrounds on other backgrounds' parts.
BENCHMARKS: dict[str, Benchmark | str] = {
    "composition1k": Benchmark(
        "test",
        {"samples": 1000, "foregrounds": 50, "samples without their trimap": 0, "composites made elsewhere": 0},
        {},
        [
            _paper("with the alpha loss alone", (59.6, 0.019, 40.5, 59.3), {"model.variant": "default"}),
            _paper("without refinement", (54.6, 0.017, 36.7, 55.3), {"model.variant": "mmagic", "model.stage": 1}),
            *(_paper("with refinement", (50.4, 0.014, 31.0, 50.8), {"model.stage": stage}) for stage in (2, 3)),
            _mmagic(1, (53.8, 0.017, 32.7, 54.5)),
            _mmagic(2, (52.3, 0.016, 29.4, 52.4)),
            _mmagic(3, (50.6, 0.015, 29.0, 50.7)),
        ],
    )
}
