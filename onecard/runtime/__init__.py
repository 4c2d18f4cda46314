"""From a plan to results.

`backend` looks up or makes the plan for what a session has recorded, within the budget that all users of a device
share. `executor` runs it turn by turn, with `segments` for the computing and `offloading` for the copies. `wrapped`
opens a session for each call of a user's model, and `gradients` hands the results back to autograd.
"""
