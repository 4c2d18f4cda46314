"""Stages II and III of FD-GAN, which teach the ReID encoder to leave pose out of its features."""
