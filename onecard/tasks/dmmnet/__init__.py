"""Video object segmentation with DMM-Net."""
