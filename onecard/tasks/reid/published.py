"""The published figures of FD-GAN's first stage, and the splits that all its stages are scored on."""

from onecard.trainer.task import Benchmark, Figures

# The authors' code takes every image of a test identity for a query. That is not the benchmarks' official protocol.
_SPLITS: dict[str, dict[str, object]] = {
    "market1501": {"queries": 16_483, "gallery images": 19_281},
    "dukemtmc": {"identities sought": 702, "gallery images": 19_889},
    "cuhk03": {"identities sought": 100, "training identities": 1367},
}
_PROTOCOL = {"eval.cascade": 100, "eval.camera_filter": True, "data.crop": [256, 128]}


def paper_row(data: str, method: str, mean_precision: float, rank1: float, source: str) -> Figures:
    first = "cascade_single_shot_rank1" if data == "cuhk03" else "cascade_rank1"
    note = "That the paper scores after the cascade, as its code does, is not confirmed."
    return Figures(method, {"cascade_map": mean_precision, first: rank1}, source, second_hand=True, note=note)


_PAPER = {"market1501": (72.5, 88.2), "dukemtmc": (61.3, 78.2), "cuhk03": (88.5, 90.1)}
_RELEASED = Figures(
    "the authors' released baseline",
    {
        "map": 69.7,
        "rank1": 86.8,
        "cascade_map": 72.7,
        "cascade_rank1": 88.2,
        "cascade_rank5": 95.9,
        "cascade_rank10": 97.6,
    },
    "two users' logs in the issues of github.com/yxgeee/FD-GAN",
    second_hand=True,
)
BENCHMARKS: dict[str, Benchmark | str] = {
    data: Benchmark(
        "test",
        {"eval.protocol": "open_reid"} | _SPLITS[data],
        _PROTOCOL,
        [
            paper_row(data, "FD-GAN's ResNet-50 baseline", *values, "Ge et al., NeurIPS 2018, from summaries of it"),
            *([_RELEASED] if data == "market1501" else []),
        ],
    )
    for data, values in _PAPER.items()
}
