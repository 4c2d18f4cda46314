"""The scheduled step: whole-batch BatchNorm on one device, in memory that need not grow with the batch.

Capture  `capture` traces one chunk's forward and backward, while `recording` splits BatchNorm as in `norm`.
         `functional` and `tidy` make the trace safe to reorder, and `separable` checks that chunks do not interact.
Plan     `graph` cuts it where BatchNorm needs all chunks, and `segments` decides what is recomputed.
         `placement` decides where the rest waits, and `search` tries rules for both against the budgets.
Run      `program` turns each segment into a function. `passes` calls each for every chunk in `turns`,
         while `offloading` moves values between the card and the host. `runner` does that for a loss that is traced
         too, and `calls` for one that is not.

docs/scheduled-step.md has the picture.
"""
