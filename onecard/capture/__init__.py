"""From the user's Python to a graph of tensor operations. The Python runs once, and only the operations wait.

    with recording(session):
        y = (x @ w).relu()        # y is a placeholder: it has a shape and a history, but no data
    session.read(y)               # the graph [x, w, mm, relu] now goes to the backend

`recorder` receives each operation below autograd and returns `placeholder` tensors, which stand for `values` that are
not computed yet. `table` says what we know of each operator, `axes` and `stencils` how it can be cut, and `norm` how
BatchNorm is split. When a result is needed, `graph` describes all that waits, for the planner.
"""
