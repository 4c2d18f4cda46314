"""Image matting. Everything is 8-bit: colours are [H, W, 3], and mattes and trimaps [H, W]."""
