"""DMM-Net's published figures."""

from onecard.trainer.task import Benchmark, Figures

_PROTOCOL = {"data.crop": [255, 448], "data.online": False}
_PROPOSALS = "The authors' proposals came from a detector that they fine-tuned."

BENCHMARKS: dict[str, Benchmark | str] = {
    "youtubevos": Benchmark(
        "val",
        {"samples": 200, "last video": "ecfedd4035", "objects": 330},  # 2019 has the same videos, and more objects
        _PROTOCOL,
        [
            Figures(
                "DMM-Net on ResNet-50, after epoch 13",
                {"j": 61.1},
                "the README of github.com/ZENGXH/DMM_Net",
                note=f"{_PROPOSALS} They score masks of 448x255. Their F is not the official one, so it is left out.",
            )
        ],
        is_held_out=True,
    ),
    "davis": Benchmark(
        "val",
        {"samples": 30, "image height": "480", "last video": "soapbox"},
        _PROTOCOL,
        [
            Figures(
                "DMM-Net",
                {"j": 68.1, "f": 73.3},
                "Zeng et al., ICCV 2019, as listed by Papers with Code",
                second_hand=True,
                note="The authors have not released how they trained for DAVIS.",
            )
        ],
    ),
}
