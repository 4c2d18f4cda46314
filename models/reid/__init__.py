"""The Siamese baseline of Ge et al., "FD-GAN: Pose-guided Feature Distilling GAN", NeurIPS 2018 (stage I).

Attribute names are those of the authors' checkpoints.
"""
