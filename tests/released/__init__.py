"""What commit 3a6333d wrote, and in their own folders what 2ea5614 and 902bc46 did. They must never be rewritten.

They are run folders after two steps, an export, a cache of proposals and a config. Each expected.json has what its
commit gave for them: `eval`, and the losses and scores of two more steps.
"""

from pathlib import Path

from timm.models import register_model
from timm.models.resnet import BasicBlock, ResNet

from tests.reid.files import write_folders


@register_model
def tiny_for_tests(pretrained=False, **options):
    network = ResNet(BasicBlock, (1, 1, 1, 1), num_classes=2, channels=(4, 4, 4, 8), stem_type="deep", stem_width=2)
    network.pretrained_cfg = {"classifier": "fc"}
    return network


def write_people():
    write_folders("people", range(12))


def earlier_run(config, split_by):
    """Return the folder of a run of `config` that an earlier release began, to be given as --config."""
    folder = Path(f"by_{split_by}")
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(f"base: {config}\ndata.split_by: {split_by}\n")
    (folder / "metrics.jsonl").touch()
    return str(folder)
