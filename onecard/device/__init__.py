"""The machine at hand: its card and its host, how much of each may be used, and how quick they are.

    budget = card_budget("8GB", device)      # the bytes for tensors, and for the allocator
    card = card_for("rtx3060", device)       # its rates and its precision

`reserving` prepares CUDA's allocator, and `cache` keeps what has been measured, planned or compiled on disk.
"""
