"""Python loads this at the start of every process on the stand-in."""

import atexit
import importlib.util
import os
import sys

from tests.card import MODE

RACED = 66  # the exit status


class After:
    """Calls a function of `tests.card` once a module has been imported."""

    def __init__(self, name, function):
        self.name, self.function = name, function

    def find_spec(self, name, path=None, target=None):
        if name != self.name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # this may have been only a question whether it exists
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), self.call())
        return spec

    def call(self):
        module, function = self.function.split(".")
        getattr(importlib.import_module(f"tests.card.{module}"), function)()


def fail_on_races():
    if (driver := sys.modules.get("tests.card.driver")) and driver.counters.races:
        print(f"{driver.counters.races} unordered accesses were seen", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(RACED)


if MODE != "dry":
    sys.meta_path.insert(0, After("torch", "values.install"))
    atexit.register(fail_on_races)
if MODE == "values":
    sys.meta_path.insert(0, After("triton.runtime.interpreter", "interpreter.install"))
if MODE in ("parts", "races"):
    sys.meta_path.insert(0, After("onecard.runtime.fused", "parts.install"))
