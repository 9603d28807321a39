"""The registry of runtimes. Export, the server and `--help` learn of a runtime from here alone."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from fgvc.bundle.manifest import Precision

# Integer activations with a zero point, as CPUs want them, or without one.
Int8Form = Literal["asymmetric", "symmetric"]


class Entry(NamedTuple):
    """The module `fgvc.runtimes.<name>`, whose imports come with `extras`.

    Its `runtime_for(options)` returns a `Runtime` class, or raises `RuntimeUnavailableError` with
    what this machine lacks.
    """

    extras: str
    variants: "tuple[Precision, ...]"
    on_gpu: bool
    int8_form: Int8Form | None = None
    # Its first start takes minutes, so export runs it only when asked to.
    builds_engine: bool = False
    # Its name in the Open Inference Protocol.
    platform: str = "onnx_onnxv1"


# Fastest first, for one precision.
RUNTIMES = {
    "tensorrt": Entry(
        "gpu,tensorrt",
        ("int8", "fp16", "fp32"),
        on_gpu=True,
        int8_form="symmetric",
        builds_engine=True,
        platform="tensorrt_plan",
    ),
    "torch": Entry("train,gpu", ("fp16", "fp32"), on_gpu=True),
    "cuda": Entry("gpu", ("fp16", "fp32"), on_gpu=True),
    "openvino": Entry("cpu", ("int8", "bf16", "fp32"), on_gpu=False, int8_form="asymmetric"),
    "cpu": Entry("cpu", ("int8", "fp32", "fp16"), on_gpu=False, int8_form="asymmetric"),
}
# Every install has it, and the others check themselves against it.
REFERENCE = "cpu"
