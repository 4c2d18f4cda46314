"""A call of a model, from its start to its gradients. Start at `driver.py`, which chooses how each call runs.

`backend` computes what was recorded, with `plans` and `fusing`. `rehearsal` and `estimates` price a call ahead of time.
`wrapping`, `hooks` and `guest` are `onecard.wrap`, `backward` is `onecard.Backward`, and `listing` is
`onecard.explain`.
"""
