"""Gated-SCNN: Takikawa et al., "Gated Shape CNNs for Semantic Segmentation", ICCV 2019.

Attribute names and `Sequential` positions are those of the authors' checkpoint.
"""
