"""The networks and their losses, as plain modules. A folder for each family, and here what they are all built with."""

# ruff: noqa: F401

from onecard.models.layout import cat_channels, is_channels_last
from onecard.models.marks import block
from onecard.models.norm import BiasedBatchNorm2d, CountedBatchNorm2d, counted_as
from onecard.models.numerics import at_least_fp32, bilinear
