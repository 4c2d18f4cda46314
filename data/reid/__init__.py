"""Person re-identification: data sets, the pair sampler, augmentation, ranking and metrics."""
