"""FD-GAN's published figures. Stage II leaves the encoder as it is, so it has those of the first stage."""

from dataclasses import replace

from onecard.tasks.reid import published as first_stage
from onecard.trainer.task import Benchmark

_PAPER = {"market1501": (77.7, 90.5), "dukemtmc": (64.5, 80.0), "cuhk03": (91.3, 92.6)}
_SOURCE = "Ge et al., NeurIPS 2018, as listed by Papers with Code"

BENCHMARKS: dict[str, Benchmark | str] = {
    data: replace(
        baseline,
        figures=[
            replace(first_stage.paper_row(data, "FD-GAN", *_PAPER[data], _SOURCE), when={"model.stage": 3}),
            *(replace(row, when={"model.stage": 2}) for row in baseline.figures),
        ],
    )
    for data, baseline in first_stage.BENCHMARKS.items()
    if isinstance(baseline, Benchmark)
}
