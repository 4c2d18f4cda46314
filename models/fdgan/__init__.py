"""Stages II and III of Ge et al., "FD-GAN: Pose-guided Feature Distilling GAN", NeurIPS 2018.

Attribute names and `Sequential` positions are those of the authors' checkpoints.
"""
