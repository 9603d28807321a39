"""Choosing a runtime and a variant for a graph, and opening them."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import NoReturn

from fgvc.bundle import Bundle, GraphFile
from fgvc.bundle.manifest import Precision
from fgvc.errors import BundleError, FgvcError, RuntimeUnavailableError, install_command
from fgvc.runtimes import RUNTIMES
from fgvc.runtimes.base import Runtime, RuntimeOptions
from fgvc.runtimes.replicas import Replicas

logger = logging.getLogger(__name__)

_REINSTALL = (
    f"Run `pip uninstall onnxruntime onnxruntime-gpu`, then {install_command('cpu')}, or the same "
    "with gpu."
)


# Fastest first. A CPU computes FP16 in FP32, and converting costs time.
_GPU_PRECISIONS: tuple[Precision, ...] = ("int8", "fp16", "fp32")
_CPU_PRECISIONS: tuple[Precision, ...] = ("int8", "bf16", "fp32", "fp16")


def open_runtime(
    bundle: Bundle, graph: str, runtime: str | Sequence[str], variant: str, options: RuntimeOptions
) -> Runtime:
    """The fastest that starts and passes its check, of `auto`, one runtime or a list of them."""
    names = _usable(runtime, options)
    found = [(n, p) for n, p in choices(bundle, graph, names) if variant in ("auto", p)]
    if not found:
        _refuse(bundle, graph, names, variant)
    *faster, last = found
    for name, precision in faster:
        file = bundle.graph_file(graph, name, precision)  # Damage is no reason to go on.
        try:
            return _open(name, file, options)
        except Exception as error:  # Each engine fails with types of its own.
            logger.warning(
                "%s cannot run as %s on the %s runtime, so the next fastest is tried. %s",
                *(file.path.name, precision, name, error),
            )
    return _open(last[0], bundle.graph_file(graph, *last), options)


def choices(bundle: Bundle, graph: str, names: Sequence[str]) -> Iterator[tuple[str, Precision]]:
    """Each of these runtimes with each variant that the bundle has for it, fastest first."""
    for on_gpu, precisions in (True, _GPU_PRECISIONS), (False, _CPU_PRECISIONS):
        for precision in precisions:
            for name, entry in RUNTIMES.items():
                suits = name in names and entry.on_gpu == on_gpu and precision in entry.variants
                if suits and precision in bundle.variants(graph, name):
                    yield name, precision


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
        runtime: type[Runtime] = import_module(f"{__package__}.{name}").runtime_for(options)
    except FgvcError as error:
        raise RuntimeUnavailableError(str(error)) from error
    except Exception as error:  # A missing or broken library may raise anything.
        reason = f"The {name} runtime cannot start: {error}. Run {install_command(entry.extras)}."
        if (
            isinstance(error, AttributeError)
            and getattr(error.obj, "__name__", "") == "onnxruntime"
        ):
            # Uninstalling one of the two packages takes the other's files with it.
            reason = f"ONNX Runtime's files are missing. {_REINSTALL}"
        raise RuntimeUnavailableError(reason) from error
    return runtime


def _open(name: str, file: GraphFile, options: RuntimeOptions) -> Runtime:
    runtime = require_runtime(name, options)
    with ExitStack() as opened:
        replicas = [opened.enter_context(closing(runtime(file, o))) for o in options.per_device()]
        opened.pop_all()
    return replicas[0] if len(replicas) == 1 else Replicas(replicas)


def _usable(runtime: str | Sequence[str], options: RuntimeOptions) -> list[str]:
    """Those of the runtimes asked for that this machine can start. There is at least one."""
    if isinstance(runtime, str) and runtime != "auto":
        require_runtime(runtime, options)
        return [runtime]
    wants_gpu = options.device.startswith("cuda")
    reasons = {
        name: unavailable(name, options)
        for name in (RUNTIMES if runtime == "auto" else runtime)
        if options.device == "auto" or RUNTIMES[name].on_gpu == wants_gpu
    }
    names = [name for name, reason in reasons.items() if reason is None]
    if not names:
        # The last needs the least, so its reason is the one to mend.
        raise RuntimeUnavailableError(list(reasons.values())[-1])
    of_gpus = [reason for name, reason in reasons.items() if RUNTIMES[name].on_gpu]
    if of_gpus and all(of_gpus) and shutil.which("nvidia-smi"):
        _warn_once(f"This machine's GPU stays unused. {of_gpus[-1]}")
    return names


def _refuse(bundle: Bundle, graph: str, names: Sequence[str], variant: str) -> NoReturn:
    known = dict.fromkeys(precision for name in names for precision in RUNTIMES[name].variants)
    runtime = f"{' or '.join(names)} runtime"
    if variant not in known:
        raise FgvcError(f"The {runtime} has no variant '{variant}'. Use auto, {', '.join(known)}.")
    present = dict.fromkeys(precision for _, precision in choices(bundle, graph, names))
    how = {
        "bf16": "to a new --out on a CPU with bf16, which adds it if the model passes its check",
        "int8": f"with --int8 --{names[0]}" if RUNTIMES[names[0]].builds_engine else "with --int8",
    }.get(variant, f"with --{variant}")
    raise BundleError(
        f"{bundle.folder} has no {variant} variant for the {runtime}. Use --variant "
        f"{' or '.join(present)}, or export it again {how}."
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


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
