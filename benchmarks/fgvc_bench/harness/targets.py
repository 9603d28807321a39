"""The runtimes and precisions that a model is measured on."""

from collections.abc import Sequence
from typing import NamedTuple

from fgvc.bundle import Bundle
from fgvc.bundle.manifest import MAIN_GRAPH
from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes import RUNTIMES
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.selection import require_runtime, unavailable
from fgvc_export.exporting import Formats


class Target(NamedTuple):
    runtime: str
    variant: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.variant}"

    @property
    def on_gpu(self) -> bool:
        return RUNTIMES[self.runtime].on_gpu

    def is_in(self, bundle: Bundle, graph: str = MAIN_GRAPH) -> bool:
        """Export offers bf16 only for some models, and on some CPUs."""
        return self.variant in bundle.variants(graph, self.runtime)


def targets(runtimes: Sequence[str] | None = None) -> list[Target]:
    """Each float variant of the named runtimes or, by default, of all that start here."""
    for name in runtimes or ():
        require_runtime(name, RuntimeOptions())
    names = runtimes or [name for name in RUNTIMES if not unavailable(name, RuntimeOptions())]
    if not names:
        raise RuntimeUnavailableError(unavailable("cpu", RuntimeOptions()))
    every = (Target(name, variant) for name in names for variant in RUNTIMES[name].variants)
    return [target for target in every if target.variant != "int8"]


def formats_for(chosen: Sequence[Target]) -> Formats:
    return Formats(fp16=any(target.variant == "fp16" for target in chosen))
