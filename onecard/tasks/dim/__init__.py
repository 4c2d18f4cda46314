"""Image matting with Deep Image Matting."""
