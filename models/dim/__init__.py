"""Deep Image Matting: Xu, Price, Cohen and Huang, CVPR 2017.

The paper's authors released no network. The two here are the public reimplementations that people use, and their
attribute names and `Sequential` positions are those of their checkpoints. Both take [N, 4, H, W]: normalised RGB,
then the trimap divided by 255.
"""
