"""Leaner forms of the families' layers. Importing this registers them with `onecard.engine.rewriting`.

After a change to a layer, prove its rewrite again and enter the digest that tests/test_rewrites.py then prints.
"""

from onecard.rewrites import dim, dmmnet, fdgan, gscnn, psmnet

__all__ = ["dim", "dmmnet", "fdgan", "gscnn", "psmnet"]
