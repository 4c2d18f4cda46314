"""Stereo matching with PSMNet."""

from onecard.tasks.psmnet.task import PSMNetTask

TASK = PSMNetTask
