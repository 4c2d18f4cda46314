"""Video object segmentation with DMM-Net."""

from onecard.tasks.dmmnet.task import DMMNetTask

TASK = DMMNetTask
