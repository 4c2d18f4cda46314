"""From the user's Python to a graph of tensor operations. The Python runs once, and only the operations wait.

`recorder` receives each operation below autograd and returns `placeholder` tensors, which stand for `values` that are
not computed yet. `operators` knows what an operation makes, `axes` how it can be cut along the batch, and `norm` how
BatchNorm is split. When a result is needed, `graph` describes all that waits, for the planner.
"""
