"""Gated-SCNN's published figures."""

from onecard.trainer.task import Benchmark, Figures

BENCHMARKS: dict[str, Benchmark | str] = {
    "cityscapes": Benchmark(
        "val",
        {"samples": 500, "image size": "2048x1024"},
        {"eval.scales": [1.0], "eval.flip": False},
        [
            Figures(
                "Gated-SCNN on WiderResNet-38",
                {"miou": 80.8, "boundary_f_3": 73.6, "boundary_f_5": 77.6, "boundary_f_9": 80.7, "boundary_f_12": 81.8},
                "Takikawa et al., ICCV 2019, tables 1 and 2",
                note="The authors also trained on Mapillary Vistas, so a start from ImageNet may fall short.",
            )
        ],
    )
}
