"""From a graph and a budget to a plan. Nothing here runs an operation.

`cuts` finds where the batch's axis is, `ordering` sorts the calls, and `lowering` turns them into a `program` of steps
in segments, after which `future` predicts the backward pass. `segments` chooses what is recomputed, `placement` what is
offloaded, and `search` tries both against the budget. `work`, `rates` and `allocator` price the result.
"""
