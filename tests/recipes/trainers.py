"""Other people's trainers, each with the line of docs/trainers.md, on small networks and made-up data.

Each function trains with validation, saves, resumes, and returns what it has learnt and measured. All is offline.
"""

import copy
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn import functional as F

WORDS = [f"w{index}" for index in range(60)]


def draw_boxes(root, images, side):
    """A data set in YOLO's layout, with 1 to 12 boxes an image."""
    rng = random.Random(0)
    for split, count in (("train", images), ("val", 4)):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for index in range(count):
            image, lines = Image.effect_noise((side, side), 0).convert("RGB"), []
            for _ in range(rng.randint(1, 12)):
                label, x, y, size = (
                    rng.randrange(2),
                    rng.uniform(0.2, 0.8),
                    rng.uniform(0.2, 0.8),
                    rng.uniform(0.1, 0.3),
                )
                corners = [side * (centre + sign * size / 2) for sign in (-1, 1) for centre in (x, y)]
                ImageDraw.Draw(image).rectangle(corners, ("red", "blue")[label])
                lines.append(f"{label} {x} {y} {size} {size}")
            image.save(root / "images" / split / f"{index}.png")
            (root / "labels" / split / f"{index}.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(f"path: {root.absolute()}\ntrain: images/train\nval: images/val\nnames: [a, b]\n")
    return str(root / "data.yaml")


class StoppedError(Exception):
    pass


def ultralytics(wrap, folder):
    from ultralytics import YOLO

    def stop(trainer):
        raise StoppedError

    def yolo(source):
        model = YOLO(source)
        model.add_callback("on_train_start", lambda trainer: wrap(trainer.model, optimizer=trainer.optimizer))
        return model

    settings = {"imgsz": 96, "batch": 8, "nbs": 8, "epochs": 2, "workers": 0, "plots": False, "optimizer": "SGD"}
    torch.manual_seed(0)
    (first := yolo("yolo11n.yaml")).add_callback("on_model_save", stop)
    try:
        first.train(data=draw_boxes(folder / "data", 16, 96), project=folder.absolute(), name="run", **settings)
    except StoppedError:
        (second := yolo(folder / "run/weights/last.pt")).train(resume=True)
    return second.trainer.model.state_dict() | second.trainer.ema.ema.state_dict(prefix="ema.")


def timm(wrap, folder):
    """The parts that its `train.py` puts together, in the same order. The script itself is not in the package."""
    from timm import create_model, utils
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy
    from timm.models import load_checkpoint, resume_checkpoint
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    def train(epoch, resume=None):
        utils.random_seed(epoch)
        model = create_model("test_resnet", num_classes=4, drop_path_rate=0.1).double()
        optimizer = create_optimizer_v2(model, "sgd", 0.01, weight_decay=1e-4)
        wrap(model, optimizer=optimizer)
        if resume:
            resume_checkpoint(model, resume, optimizer)
        ema = utils.ModelEmaV3(model, decay=0.9)
        if resume:
            load_checkpoint(ema.module, resume, use_ema=True)
        CosineLRScheduler(optimizer, t_initial=2).step(epoch)
        mixup, scores = Mixup(0.2, 1.0, num_classes=4), {}
        for step in range(4):
            images, targets = mixup(torch.randn(16, 3, 96 + 8 * step, 96).double(), torch.randint(4, (16,)))
            SoftTargetCrossEntropy()(model.train()(images), targets).backward()
            utils.dispatch_clip_grad(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ema.update(model, step=4 * epoch + step)
        with torch.inference_mode():
            for name, each in (("model", model), ("ema", ema.module)):
                scores[name] = each.eval()(images).logsumexp(1)
        saver = utils.CheckpointSaver(model, optimizer, model_ema=ema, checkpoint_dir=str(folder))
        saver.save_checkpoint(epoch, scores["ema"].mean().item())
        return model.state_dict() | ema.state_dict() | scores

    train(0)
    return train(1, str(folder / "last.pth.tar"))


def monai(wrap, folder):
    from monai import engines, handlers, transforms
    from monai.data import DataLoader, Dataset, MetaTensor
    from monai.inferers import SlidingWindowInferer
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet
    from monai.utils import set_determinism
    from torch.optim.swa_utils import AveragedModel

    def train(epochs, resume=None):
        set_determinism(0)
        volumes = [torch.randn(1, 32, 32, 32 + 8 * (index // 2)).double() for index in range(8)]
        samples = [{"image": MetaTensor(x), "label": MetaTensor((x > 0).double())} for x in volumes]
        flipped = Dataset(samples, transforms.RandFlipd(["image", "label"], 0.5, 0))
        network = UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=2, norm="batch").double()
        optimizer, average = torch.optim.SGD(network.parameters(), 0.1, 0.9), AveragedModel(network)
        wrap(network, optimizer=optimizer)
        loss, inferer = DiceCELoss(to_onehot_y=True, softmax=True), SlidingWindowInferer((32, 32, 32), 2)
        validator = engines.SupervisedEvaluator("cpu", DataLoader(Dataset(samples[-1:])), network, inferer=inferer)
        trainer = engines.SupervisedTrainer("cpu", epochs, DataLoader(flipped, batch_size=2), network, optimizer, loss)
        trainer.add_event_handler(engines.IterationEvents.MODEL_COMPLETED, lambda: average.update_parameters(network))
        state = {"network": network, "optimizer": optimizer, "average": average, "trainer": trainer}
        handlers.ValidationHandler(1, validator).attach(trainer)
        handlers.CheckpointSaver(str(folder), state, save_final=True, final_filename="last.pt").attach(trainer)
        if resume:
            handlers.CheckpointLoader(resume, state).attach(trainer)
        trainer.run()
        return (
            network.state_dict() | average.state_dict() | {"prediction": validator.state.output[0]["pred"].as_tensor()}
        )

    train(1)
    return train(2, str(folder / "last.pt"))


def sentences(count, seed):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(8, 96))) for _ in range(count)]


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["[PAD]", *WORDS])}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=128)


def trained_twice(make_trainer, kind, folder):
    """Train for two epochs, and then again from the first one's checkpoint."""
    options = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "learning_rate": 0.05, "optim": "sgd"}
    options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none", "disable_tqdm": True}
    for resume in (None, str(folder / "checkpoint-3")):
        torch.manual_seed(0)
        (trainer := make_trainer(kind(str(folder), **options))).train(resume)
    return trainer.model.state_dict() | {"score": torch.tensor(trainer.evaluate()["eval_loss"])}


def peft(wrap, folder):
    import transformers
    from peft import LoraConfig, get_peft_model

    def make_trainer(arguments):
        tokenizer, config = word_tokenizer(), transformers.GPT2Config(vocab_size=61, n_embd=64, n_layer=4, n_head=2)
        base = transformers.GPT2LMHeadModel(config)
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)).double()
        wrap(model)
        train, test = ([tokenizer(each) for each in sentences(count, count)] for count in (24, 8))
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(model, arguments, collate, train, test)

    return trained_twice(make_trainer, transformers.TrainingArguments, folder)


def sentence_transformers(wrap, folder):
    import sentence_transformers as st
    import transformers
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 256}
    transformers.BertModel(transformers.BertConfig(vocab_size=61, **sizes)).double().save_pretrained(folder / "base")
    word_tokenizer().save_pretrained(folder / "base")

    def make_trainer(arguments):
        wrap(model := st.SentenceTransformer(str(folder / "base"), device="cpu").double(), calls=2)
        pairs = (
            Dataset.from_dict({"anchor": sentences(count, 1), "positive": sentences(count, 2)}) for count in (24, 8)
        )
        return st.SentenceTransformerTrainer(model, arguments, *pairs, losses.MultipleNegativesRankingLoss(model))

    return trained_twice(make_trainer, st.SentenceTransformerTrainingArguments, folder)


def diffusers(wrap, folder):
    """As its training scripts: under accelerate, with its moving average, and sampling as the validation."""
    from accelerate import Accelerator
    from diffusers import DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel

    def train(resume):
        torch.manual_seed(resume)
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        unet = UNet2DModel(32, block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=4, **blocks).double()
        optimizer, ema = torch.optim.SGD(unet.parameters(), 0.01, 0.9), EMAModel(unet.parameters())
        wrap(unet, optimizer=optimizer)
        accelerator, noiser = Accelerator(gradient_accumulation_steps=2), DDPMScheduler(100)
        unet, optimizer = accelerator.prepare(unet, optimizer)
        accelerator.register_for_checkpointing(ema)
        if resume:
            accelerator.load_state(str(folder / "state"))
        for step in range(4):
            (images, noise), times = torch.randn(2, 4, 3, 32, 32 + 2 * step).double(), torch.randint(100, (4,))
            with accelerator.accumulate(unet):
                accelerator.backward(F.mse_loss(unet(noiser.add_noise(images, noise, times), times).sample, noise))
                optimizer.step()
                optimizer.zero_grad()
            ema.step(unet.parameters())
        accelerator.save_state(str(folder / "state"))
        weights = copy.deepcopy(unet.state_dict())
        ema.copy_to(unet.parameters())
        (pipeline := DDPMPipeline(unet, noiser)).save_pretrained(folder / "pipeline")
        pictures = pipeline(2, torch.Generator().manual_seed(0), num_inference_steps=3, output_type="np").images
        return weights | unet.state_dict(prefix="ema.") | {"pictures": torch.from_numpy(np.array(pictures))}

    train(False)
    return train(True)


def stored_files(folder):
    return [each for each in Path(folder).rglob("*") if each.suffix in (".pt", ".bin", ".tar", ".pth", ".safetensors")]
