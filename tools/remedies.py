"""Set `wrap` beside each trainer's own remedy. `make test-trainers` installs what this needs.

    python -m tools.remedies [JOB ...]

A job's network has its real size. Each way runs in a process of its own, in bf16 with AdamW, and reads its loss at
every step. A GPU is held to the job's size of card, and the time of a round of the job's sizes is measured. Without one
it runs on the stand-in card, and that time is simulated at an RTX 3060's rates.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import onecard
from onecard.bench.on_card import wall_clock
from onecard.bench.tables import markdown
from onecard.device.budgets import cap_allocator, card_budget
from tests import card
from tests.card.launch import environment
from tools.simulated import MIB

Built = tuple[nn.Module, Callable[[int], Tensor]]  # a model, and its loss on a batch of a given size
PLAIN, OURS, CHECKPOINTING, CACHED, COMPILED = "plain", "onecard", "checkpointing", "cached loss", "torch.compile"
_CLASSES, _CUDA = 14, torch.device("cuda", 0)


def ids(*shape: int) -> Tensor:
    return torch.randint(_CLASSES, shape, device="cuda")


def maps(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda")


def timm(way: str) -> Built:
    from timm import create_model

    model: Any = create_model("resnet50").to(memory_format=torch.channels_last)
    model.set_grad_checkpointing(way == CHECKPOINTING)
    torch._functorch.config.activation_memory_budget = 0.5
    run = torch.compile(model) if way == COMPILED else model
    return model, lambda side: F.cross_entropy(run(maps(256, side, side, 3).permute(0, 3, 1, 2)), ids(256))


def peft(way: str) -> Built:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16, use_cache=False))
    if way == CHECKPOINTING:
        base.gradient_checkpointing_enable()
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return model, lambda length: model(input_ids=ids(8, length), labels=ids(8, length)).loss


def sentence_transformers(way: str) -> Built:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import losses
    from transformers import BertConfig, BertModel

    from tests.recipes.trainers import word_tokenizer

    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        BertModel(BertConfig()).save_pretrained(folder)
        word_tokenizer().save_pretrained(folder)
        model = SentenceTransformer(folder, device="cuda")
    loss = (losses.CachedMultipleNegativesRankingLoss if way == CACHED else losses.MultipleNegativesRankingLoss)(model)
    return model, lambda length: loss(
        [{"input_ids": ids(128, each), "attention_mask": ids(128, each).fill_(1)} for each in (32, length)], ids(128)
    )


def diffusers(way: str) -> Built:
    from diffusers import UNet2DModel

    model = UNet2DModel(block_out_channels=(128, 128, 256, 256), attention_head_dim=64)
    if way == CHECKPOINTING:
        model.enable_gradient_checkpointing()
    return model, lambda side: F.mse_loss(model(x := maps(64, 3, side, side), ids(64)).sample, x)


def monai(way: str) -> Built:
    from monai.losses import DiceCELoss
    from monai.networks.nets import SwinUNETR

    model, loss = (
        SwinUNETR(1, _CLASSES, feature_size=48, use_checkpoint=way == CHECKPOINTING),
        DiceCELoss(True, True, softmax=True),
    )
    return model, lambda side: loss(model(maps(2, 1, side, side, side)), ids(2, 1, side, side, side))


class Job(NamedTuple):
    build: Callable[[str], Built]
    title: str
    card: str
    sizes: tuple[int, ...]
    remedies: tuple[str, ...] = (CHECKPOINTING,)


JOBS = [
    Job(timm, "ResNet-50, 256 images", "8GB", (224,), (CHECKPOINTING, COMPILED)),
    Job(peft, "GPT-2 medium with LoRA, 8 texts", "8GB", (320, 256, 352, 288)),
    Job(sentence_transformers, "BERT, 128 pairs", "8GB", (128, 112, 136, 120), (CACHED,)),
    Job(diffusers, "U-Net, 64 images", "8GB", (64,)),
    Job(monai, "Swin UNETR, two volumes", "8GB", (96,)),
]


def measure(job: Job, way: str) -> dict[str, float]:
    """Return the seconds of a step and the allocator's peak, after the first rounds."""
    if card.MODE:
        from tests.card import driver, timeline

        driver.counters.total = (400_000 if way == PLAIN else MIB[job.card]) * 2**20
    elif way != PLAIN:
        cap_allocator(_CUDA, card_budget(job.card, _CUDA).reserved)
    name = f"rtx3060-{job.card}" if card.MODE else job.card
    with torch.device("cuda"):
        model, loss = job.build(way)
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], fused=True)
    if way == OURS:
        fuses = len(job.sizes) == 1  # as `auto` does in a long run on one size
        onecard.wrap(
            model, optimizer=optimizer, card=name, host="12GB", compile=fuses or "auto", self_check=not card.MODE
        )

    def round_of_steps() -> None:
        for size in job.sizes:
            with torch.autocast("cuda", torch.bfloat16):
                value = loss(size)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            value.item()

    for _ in range(4):
        round_of_steps()
    seconds = (
        timeline.simulate(round_of_steps, timeline.CARDS[name], steps=2).step
        if card.MODE
        else wall_clock(round_of_steps, _CUDA)["step_seconds"]
    )
    return {"seconds": seconds / len(job.sizes), "gib": torch.cuda.max_memory_allocated() / 2**30}


def _cell(job: Job, way: str) -> str:
    command = [sys.executable, "-m", "tools.remedies", "--measure", job.build.__name__, way]
    variables = (
        os.environ
        | ({} if torch.cuda.is_available() else environment("dry"))
        | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    )
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if lines := [line for line in done.stdout.splitlines() if line.startswith("{")]:
        cell = "{seconds:.2f} s, {gib:.1f} GiB".format(**json.loads(lines[-1]))
    else:
        cell = (
            "does not fit" if "OutOfMemory" in done.stderr else f"failed: {done.stderr.strip().splitlines()[-1]:.200}"
        )
    print(f"{job.title}, {way}: {cell}", file=sys.stderr, flush=True)
    return cell


def main(words: list[str]) -> None:
    """Print the table of the named jobs, or of all."""
    jobs = [job for job in JOBS if job.build.__name__ in words or not words]
    if words[:1] == ["--measure"]:
        print(json.dumps(measure(jobs[0], words[-1])), flush=True)
        return
    columns = {
        "Job": [f"{job.build.__name__}: {job.title}" for job in jobs],
        "Card": [job.card for job in jobs],
        "Plain, on a huge card": [_cell(job, PLAIN) for job in jobs],
        "onecard": [_cell(job, OURS) for job in jobs],
        "Its own remedy": ["; ".join(f"{way}: {_cell(job, way)}" for way in job.remedies) for job in jobs],
    }
    print(markdown(columns))


if __name__ == "__main__":
    main(sys.argv[1:])
