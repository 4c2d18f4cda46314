"""The trainer, which is a user of the library: the optimiser's step, validation, checkpoints, processes and reports."""
