"""PSMNet: Chang and Chen, "Pyramid Stereo Matching Network", CVPR 2018.

Attribute names and `Sequential` positions are those of the authors' checkpoints.
"""
