"""The scheduled step: whole-batch BatchNorm on one device, in memory that need not grow with the batch.

Capture  `capture` traces one chunk's forward and backward, with BatchNorm split as in `norm`.
         `tidy` makes the trace safe to reorder, and `separable` checks that chunks do not interact.
Plan     `graph` cuts it where BatchNorm needs all chunks, and `segments` decides what is redone.
         `placement` decides where the rest waits, and `search` tries rules for both against the budgets.
Run      `program` turns each segment into a function. `runner` calls each for every chunk in `turns`,
         while `parking` moves values between the card and the host.

docs/scheduled-step.md has the picture.
"""
