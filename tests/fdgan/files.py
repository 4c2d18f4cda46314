"""People with poses, and weights as the authors save them."""

from pathlib import Path

import numpy as np
import torch

from tests.reid.files import write_folders

TINY = ("model.backbone=resnet10t", "model.pretrained=false", "model.width=4", "data.workers=0")


def write_pose(path, seed=0):
    points = np.random.default_rng(seed).integers(0, (32, 16), (18, 2))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{row} {column}\n" for row, column in points))
    return points


def write_posed(root, count):
    write_folders(root, range(count))
    for number, image in enumerate(sorted(Path(root).glob("*/*.png"))):
        write_pose(Path(root, "poses", image.parent.name, f"{image.stem}.txt"), number)


def write_four_files(state, folder, epoch):
    Path(folder).mkdir(exist_ok=True)
    for network in ("net_E", "net_G", "net_Di", "net_Dp"):
        own = {
            key.replace(network, "module", 1): value.flatten() if "Di.embed_model.classifier" in key else value
            for key, value in state.items()
            if key.startswith(f"{network}.") and "num_batches" not in key
        }
        torch.save(own, Path(folder, f"{epoch}_{network}.pth"), _use_new_zipfile_serialization=False)
