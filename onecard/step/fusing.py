"""Deciding whether a model's graphs are fused, which makes steps quicker but costs the time of compiling.

`memory.compile=true` always fuses, and `false` never. Under `auto`, a run that is known to be long is granted the time
ahead. Otherwise a graph must earn it, by coming again until fusing would have saved as long as compiling takes.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from onecard.capture.graph import Call, Graph, Recording
from onecard.device.cards import Card
from onecard.messages import notice_once
from onecard.planner.fusion import fused_shape
from onecard.planner.rates import COMPILE_SECONDS
from onecard.runtime.compilation import CannotCompile
from onecard.runtime.executor import Executable
from onecard.runtime.inductor import why_not
from onecard.step.plans import GraphPlans
from onecard.step.settings import MemoryConfig

_RUNS_BEFORE_FUSING = 2  # of one graph, before a fused plan is even made for it
USUAL_GAIN = 0.15  # the share of a step's time that fusing saves


@dataclass
class Fusing:
    """Whether a model may be fused, and how long it may still compile.

    Attributes:
        granted: The seconds of compiling that it need not earn. With 0, each graph must earn its own. Infinity demands
            that every graph is compiled. With None, none is, and fused kernels run as their parts.
    """

    is_on: bool = False
    granted: float | None = math.inf

    @classmethod
    def allowed_by(cls, memory: MemoryConfig, device: torch.device, elsewhere: Card | None = None) -> "Fusing":
        """Follow the settings, for a run on `device`, or for one that will be `elsewhere`."""
        if memory.compile != "auto" or memory.step == "eager":
            return cls(memory.compile is True and memory.step != "eager")
        # Triton needs the same generation of cards as bf16 does.
        has_triton = elsewhere.precision.name == "bf16" if elsewhere else device.type == "cuda"
        return cls(has_triton and memory.recompute == "auto", 0)

    def grant(self, graphs: Iterable[Graph], run_seconds: float, device: torch.device | None) -> None:
        """Decide for a whole run of these graphs. It compiles on `device`, which is None for another machine.

        Raises:
            CannotCompile: The settings demand fusing, and this machine lacks something.
        """
        if self.is_on and device and (reason := why_not(device)):
            self._give_up(CannotCompile(reason))
        if self.is_on and self.granted == 0:  # under `auto`
            operators = {entry.operator for graph in graphs for entry in graph.entries if isinstance(entry, Call)}
            needed = COMPILE_SECONDS * sum(1 for each in operators if fused_shape(each))
            self.is_on = needed > 0 and USUAL_GAIN * run_seconds > needed
            self.granted = 2 * needed

    def pays_for(self, plans: GraphPlans, find: Callable[[bool], Executable], recording: Recording) -> bool:
        """Return whether a graph is fused this time. `find(fused)` returns its fused or its unfused plan.

        A run of unknown length loses at most the time of compiling, and shapes that come once are never compiled.
        """
        granted = self.granted
        if not self.is_on or granted is None or granted == math.inf or plans.is_fused:
            return self.is_on
        plans.runs += 1
        if not granted and plans.runs <= _RUNS_BEFORE_FUSING:
            return False
        if reason := why_not(plans.device):
            return self._give_up(CannotCompile(reason))
        fused = find(True)
        if (seconds := fused.compilation(recording).seconds) <= granted:
            self.granted, plans.is_fused = granted - seconds, True
        else:
            unfused = find(False).plan
            plans.saved += unfused.seconds - fused.plan.seconds
            # Fuse if that comes nearer to fitting or, if both fit, once it has earned its time.
            plans.is_fused = (fused.plan.excess(), seconds) < (unfused.excess(), plans.saved)
        return plans.is_fused

    def compile(self, executable: Executable, recording: Recording) -> bool:
        """Compile a plan's fused kernels, if it has any. Return False if that fails, and fuse nothing from then on."""
        if not executable.is_compiled and self.granted is not None:
            try:
                if reason := why_not(executable.device):
                    raise CannotCompile(reason)
                executable.compilation(recording).run()
            except CannotCompile as error:
                return self._give_up(error)
            executable.is_compiled = True
        return True

    def _give_up(self, error: CannotCompile) -> Literal[False]:
        if self.granted == math.inf:
            raise error
        notice_once(
            f"The step runs unfused, which is slower, since {error.reason}. memory.compile=false hides this notice."
        )
        self.is_on = False
        return False
