"""Time YOLO11n's epochs on the CPU, with and without `wrap`. `make test-trainers` installs what this needs.

    python -m tools.yolo_epochs

Every batch has another number of boxes. Each way trains in a process of its own, with an empty cache of plans.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onecard
from onecard.bench.tables import markdown
from onecard.messages import gib
from tests.recipes.trainers import draw_boxes

IMAGES, SIDE, BATCH, EPOCHS = 192, 320, 16, 5
PLAIN, CARDS = "plain", ("8GB", "1.09GB")  # the step fits the first, and the second has room for half of it


def train(card: str) -> tuple[list[float], int]:
    """Return each epoch's seconds, and the counted peak of the recorded steps."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
        os.environ.update(YOLO_CONFIG_DIR=folder, ONECARD_CACHE=folder)
        from ultralytics import YOLO

        model, starts, ends = YOLO("yolo11n.yaml"), [], []
        if card != PLAIN:
            model.add_callback(
                "on_train_start", lambda own: onecard.wrap(own.model, optimizer=own.optimizer, card=card)
            )
        model.add_callback("on_train_epoch_start", lambda _: starts.append(time.perf_counter()))
        model.add_callback("on_train_epoch_end", lambda _: ends.append(time.perf_counter()))
        data, quiet = draw_boxes(Path(folder, "data"), IMAGES, SIDE), {"workers": 0, "plots": False, "val": False}
        model.train(data=data, imgsz=SIDE, batch=BATCH, nbs=BATCH, epochs=EPOCHS, project=folder, **quiet)
    reports = [] if card == PLAIN else onecard.report(model.trainer.model)
    print(card, *reports, sep="\n", flush=True)
    seconds = [end - start for start, end in zip(starts, ends, strict=True)]
    return seconds, max((each.counted for each in reports), default=0)


def main() -> None:
    """Print the table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        seconds, peaks = zip(*pool.map(train, (PLAIN, *CARDS)), strict=True)
    columns = {
        "Card": [PLAIN, *CARDS],
        "Counted peak": [gib(peak) if peak else "" for peak in peaks],
        "First epoch, s": [f"{each[0]:.1f}" for each in seconds],
        "Later epochs, mean s": [f"{statistics.mean(each[1:]):.1f}" for each in seconds],
    }
    print(markdown(columns))


if __name__ == "__main__":
    main()
