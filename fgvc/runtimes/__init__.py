"""The registry of runtimes, and the choice among them."""

import logging
import shutil
from contextlib import ExitStack, closing
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import NamedTuple

from fgvc.bundle import Bundle
from fgvc.errors import FgvcError, RuntimeUnavailableError, install_command
from fgvc.runtimes.base import Runtime, RuntimeOptions
from fgvc.runtimes.replicas import Replicas

__all__ = [
    "RUNTIMES",
    "Runtime",
    "fastest_variant",
    "open_runtime",
    "require_runtime",
    "unavailable",
]

logger = logging.getLogger(__name__)

_REINSTALL = (
    f"Run `pip uninstall onnxruntime onnxruntime-gpu`, then {install_command('cpu')}, or the same "
    "with gpu."
)


class Entry(NamedTuple):
    """The module `fgvc.runtimes.<name>`, whose imports come with `extras`.

    Its `runtime_for(options)` returns a `Runtime` class, or raises `RuntimeUnavailableError` with
    what this machine lacks.
    """

    extras: str
    variants: tuple[str, ...]  # fastest first
    automatic: bool = True


# Fastest first.
RUNTIMES = {
    "tensorrt": Entry("gpu,tensorrt", ("int8", "fp16", "fp32")),
    "cuda": Entry("gpu", ("fp16", "fp32")),
    "torch": Entry("train,gpu", ("fp16",), automatic=False),
    "cpu": Entry("cpu", ("int8", "fp32", "fp16")),
}


def open_runtime(
    bundle: Bundle, graph: str, name: str, variant: str, options: RuntimeOptions
) -> Runtime:
    name = _fastest(options) if name == "auto" else name
    runtime = require_runtime(name, options)
    if variant == "auto":
        variant = fastest_variant(bundle, graph, name)
    elif variant not in RUNTIMES[name].variants:
        choices = ", ".join(RUNTIMES[name].variants)
        raise FgvcError(f"The {name} runtime has no variant '{variant}'. Use auto, {choices}.")
    file = bundle.graph_file(graph, name, variant)
    with ExitStack() as opened:
        replicas = [opened.enter_context(closing(runtime(file, o))) for o in options.per_device()]
        opened.pop_all()
    return replicas[0] if len(replicas) == 1 else Replicas(replicas)


def fastest_variant(bundle: Bundle, graph: str, name: str) -> str:
    present, preferred = bundle.variants(graph, name).values(), RUNTIMES[name].variants
    return next((choice for choice in preferred if choice in present), preferred[0])


def unavailable(name: str, options: RuntimeOptions) -> str | None:
    """Why this machine cannot start a runtime, or None if it can."""
    try:
        require_runtime(name, options)
    except RuntimeUnavailableError as error:
        return str(error)
    return None


def require_runtime(name: str, options: RuntimeOptions) -> type[Runtime]:
    if name not in RUNTIMES:
        raise FgvcError(f"There is no runtime '{name}'. Use auto, {', '.join(RUNTIMES)}.")
    entry = RUNTIMES[name]
    _require_one_onnxruntime()
    try:
        runtime: type[Runtime] = import_module(f"{__name__}.{name}").runtime_for(options)
    except (ImportError, OSError) as error:
        raise RuntimeUnavailableError(
            f"The {name} runtime cannot start: {error}. Run {install_command(entry.extras)}."
        ) from error
    except AttributeError as error:
        if getattr(error.obj, "__name__", "") != "onnxruntime":
            raise
        # Uninstalling one of the two packages takes the other's files with it.
        raise RuntimeUnavailableError(f"ONNX Runtime's files are missing. {_REINSTALL}") from error
    return runtime


@cache
def _require_one_onnxruntime() -> None:
    cpu, gpu = (
        {str(found.locate_file("")) for found in distributions(name=name)}
        for name in ("onnxruntime", "onnxruntime-gpu")
    )
    if cpu & gpu:
        raise RuntimeUnavailableError(
            f"onnxruntime and onnxruntime-gpu have overwritten each other's files. {_REINSTALL}"
        )


def _fastest(options: RuntimeOptions) -> str:
    reasons: dict[str, str] = {}
    for name, entry in RUNTIMES.items():
        if entry.automatic:
            reason = unavailable(name, options)
            if reason is None:
                if name == "cpu" and options.device == "auto" and _has_gpu():
                    logger.warning("This machine's GPU stays unused. %s", reasons["cuda"])
                return name
            reasons[name] = reason
    raise RuntimeUnavailableError(reasons["cuda" if options.device.startswith("cuda") else "cpu"])


def _has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None
