"""From a graph and a budget to a plan. Nothing here runs an operation or touches a device.

    plan = Planner(graph, Options()).plan(Budget(card=2**30, host=2**33))
    plan.strategy.chunk, plan.peak, plan.seconds

`cuts` finds the batch's axis, `ordering` sorts the calls, and `lowering` turns them into a `program` of instructions in
segments, after which `future` predicts the backward pass. `segments` chooses what is recomputed, `placement` what is
offloaded, and `search` tries both against the budget. `work`, `rates` and `allocator` price the resulting `plan`.
"""
