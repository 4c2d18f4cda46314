"""Person re-identification with the Siamese ResNet-50 of FD-GAN's first stage."""
