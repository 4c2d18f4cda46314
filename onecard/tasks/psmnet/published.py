"""PSMNet's published figures."""

from onecard.trainer.task.published import Benchmark, Figures

BENCHMARKS: dict[str, Benchmark | str] = {
    "sceneflow": Benchmark(
        "val",
        {"samples": 4370, "image size": "960x540"},
        {"data.render_pass": "clean"},
        [
            Figures(
                "PSMNet with stacked hourglasses",
                {"epe": 1.09},
                "Chang and Chen, CVPR 2018, as quoted in github.com/JiaRenChang/PSMNet and in later papers' tables",
                second_hand=True,
                note="The authors' code averages over batches of 8 pairs, and onecard over pairs.",
            )
        ],
    ),
    "kitti2015": "the paper's figures are for KITTI's test set, which only its server scores (see `onecard predict`), "
    "and for 40 validation pairs that the authors do not name",
    "kitti2012": "the paper's figures are for KITTI's test set, which only its server scores (see `onecard predict`)",
}
