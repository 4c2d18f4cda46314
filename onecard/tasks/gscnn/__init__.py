"""Semantic segmentation with Gated-SCNN."""

from onecard.tasks.gscnn.task import GatedSCNNTask

TASK = GatedSCNNTask
