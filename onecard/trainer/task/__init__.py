"""What a task is to the trainer. Start at `base.py`, which has `onecard.Task`.

A task imports from here the types that its methods take and return, and the helpers that build them.
"""

# ruff: noqa: F401

from onecard.config.files import Settings
from onecard.data.seeds import Seeds
from onecard.models.weights import StateDict, Weights
from onecard.trainer.task.base import Task
from onecard.trainer.task.deployment import OnnxSignature
from onecard.trainer.task.optimizers import build_optimizer
from onecard.trainer.task.prediction import files_by_stem, group_images, subfolder
from onecard.trainer.task.published import Benchmark, Figures
from onecard.trainer.task.review import Guess, Ranked, Review
from onecard.trainer.task.rewriting import is_repeatable, rewrite
from onecard.trainer.task.samples import Listed, Sample, Samples
from onecard.trainer.task.types import Best, Infer, Inputs, Pictures, Terms, Totals, Update
