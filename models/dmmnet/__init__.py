"""Zeng et al., "DMM-Net: Differentiable Mask-Matching Network for Video Object Segmentation", ICCV 2019.

Attribute names and `Sequential` positions are those of the authors' checkpoints.
"""
