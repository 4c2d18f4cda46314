"""From a plan to results.

    Execution(Executable(graph, plan, device), recording, offloader, targets=[]).finish()

`executor` runs a plan turn by turn, with `segments` for the computing, `offloading` for the copies, and `fused` and
`compilation` for Inductor's kernels. `state` is what all models on one device share.
"""
