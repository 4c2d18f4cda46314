"""What commit 3a6333d wrote, and in its own folder what 2ea5614 did. These files must never be rewritten.

They are run folders after two steps, an export, a cache of proposals and a config. Each expected.json has what its
commit gave for them: `eval`, and the losses and scores of two more steps.
"""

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
