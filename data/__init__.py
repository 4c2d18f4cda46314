"""Data sets, file formats, augmentation and the built-in samples. Everything here works on NumPy arrays."""
