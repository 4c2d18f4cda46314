"""Image matting with Deep Image Matting."""

from onecard.tasks.dim.task import DIMTask

TASK = DIMTask
