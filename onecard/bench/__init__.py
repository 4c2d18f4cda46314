"""Comparing steps with the plain step, for `onecard verify`, `onecard bench` and `make gpu-check`.

The *plain step* is the published step in ordinary PyTorch, with the replicas in turn. A *trick* is any way to save
memory in it, and a *row* is one trick, or one of our plans, in the benchmark's table. Read `trick.py` first. Then
`counting.py` counts a step's memory, `comparison.py` checks its result, and `measuring.py` times it.
"""
