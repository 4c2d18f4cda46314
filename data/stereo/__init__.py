"""Rectified stereo pairs with the left view's disparity: left (x, y) matches right (x - d, y)."""
