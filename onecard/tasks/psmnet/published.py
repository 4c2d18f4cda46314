"""PSMNet's published figures."""

from onecard.trainer.task import Benchmark, Figures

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
            ),
            Figures(
                "the same, trained again with align_corners=False",
                {"epe": 0.974},
                "the author, in the issues of github.com/JiaRenChang/PSMNet",
                when={"model.align_corners": False},
            ),
        ],
    ),
    "kitti2015": Benchmark(
        "val",
        {"samples": 40, "pairs that the author does not name": 0},
        {},
        [
            Figures(
                "PSMNet, fine-tuned on the other 160 pairs",
                {"d1_all": 1.83},
                "the author, in the issues of github.com/JiaRenChang/PSMNet",
                note="His code scores a crop and averages over batches. Weights that saw all 200 pairs do better.",
            )
        ],
        is_held_out=True,
    ),
    "kitti2012": "the paper's figures are for KITTI's test set, which only its server scores (see `onecard predict`)",
}
