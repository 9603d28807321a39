"""ONNX's operators at opset 18, and our fused ones, in torch.

Each takes the operator's inputs in order, and its attributes by name. An attribute that it does not
know is an error. An input of the type `Numbers` must be a constant, and arrives as a list.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Numbers = list[Any]
Ints = Sequence[int]

_TYPES = {
    1: torch.float32,
    2: torch.uint8,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
}


def attention(
    tokens: Tensor, weight: Tensor, bias: Tensor, *, num_heads: int, scale: float
) -> Tensor:
    parts = linear(tokens, weight, bias).unflatten(2, (3, num_heads, -1)).permute(2, 0, 3, 1, 4)
    query, key, value = parts.unbind()
    mixed = F.scaled_dot_product_attention(query, key, value, scale=scale)
    return mixed.transpose(1, 2).flatten(2)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight.T, bias)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    **transposed: int,
) -> Tensor:
    a, b = (x.T if transposed.get(f"trans{name}") else x for name, x in (("A", a), ("B", b)))
    if c is not None:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    return a @ b if alpha == 1 else alpha * (a @ b)


def _window(
    x: Tensor,
    fill: float,
    pads: Ints = (0, 0, 0, 0),
    strides: Ints = (1, 1),
    dilations: Ints = (1, 1),
    auto_pad: str = "NOTSET",
) -> tuple[Tensor, list[int], list[int], list[int]]:
    """The input, and torch's stride, padding and dilation. Torch pads both sides alike."""
    if auto_pad not in ("NOTSET", "VALID"):
        raise NotImplementedError(f"auto_pad={auto_pad}")
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom), value=fill), 0, 0
    return x, list(strides), [top, left], list(dilations)


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Tensor:
    x, *steps = _window(x, 0, **window)
    return F.conv2d(x, weight, bias, steps[0], steps[1], steps[2], group)


def conv_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    shortcut: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    **window: Any,
) -> Tensor:
    """Run apart, the bias, shortcut and ReLU take about as long as a ResNet's convolutions."""
    if not suits_cudnn(x, group):
        result = conv(x, weight, bias, group=group, **window)
        return torch.relu(result if shortcut is None else result + shortcut)
    x, stride, padding, dilation = _window(x, 0, **window)
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, 1)
    return torch.cudnn_convolution_add_relu(
        x, weight, shortcut, 1.0, bias, stride, padding, dilation, 1
    )


def suits_cudnn(x: Tensor, groups: int) -> bool:
    """Its fused kernels are slow unless the channels fill a tensor core's row.

    Inductor cannot trace them, and fuses those steps itself.
    """
    fast = x.is_cuda and x.dtype == torch.float16 and groups == 1 and x.shape[1] % 8 == 0
    return fast and not torch.compiler.is_compiling()


def max_pool(
    x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Tensor:
    x, stride, padding, dilation = _window(x, -torch.inf, **window)
    return F.max_pool2d(x, list(kernel_shape), stride, padding, dilation, bool(ceil_mode))


def average_pool(
    x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    padded, stride, padding, _ = _window(x, 0, **window)
    if padded is not x and not count_include_pad:
        raise NotImplementedError("AveragePool with uneven padding")
    counts_padding = bool(count_include_pad)
    return F.avg_pool2d(
        padded, list(kernel_shape), stride, padding, bool(ceil_mode), counts_padding
    )


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
) -> Tensor:
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return function(x, axes or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        raise NotImplementedError("ArgMax with select_last_index")
    return x.argmax(axis, bool(keepdims))


def reshape(x: Tensor, shape: Numbers, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


def expand(x: Tensor, shape: Numbers) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


def squeeze(x: Tensor, axes: Numbers | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


def unsqueeze(x: Tensor, axes: Numbers) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def cut(
    x: Tensor,
    starts: Numbers,
    ends: Numbers,
    axes: Numbers | None = None,
    steps: Numbers | None = None,
) -> Tensor:
    index = [slice(None)] * x.ndim
    for number, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[number], ends[number], steps[number] if steps else 1)
    return x[tuple(index)]


def split(
    x: Tensor, sizes: Numbers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    return x.chunk(num_outputs, axis) if sizes is None else x.split(sizes, axis)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    rows = x.index_select(axis, indices.flatten() % x.shape[axis])  # An index may be negative.
    return rows.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def pad(
    x: Tensor, pads: Numbers, value: Numbers | None = None, *, mode: str = "constant"
) -> Tensor:
    widths = [n for axis in reversed(range(x.ndim)) for n in pads[axis :: x.ndim]]
    return F.pad(x, widths, mode, value[0] if value else 0)


def clip(x: Tensor, low: Numbers | None = None, high: Numbers | None = None) -> Tensor:
    return x.clamp(low[0] if low else None, high[0] if high else None)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _direct(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Torch's built-in functions have no signature to read."""

    def call(*tensors: Tensor) -> Tensor:
        return function(*tensors)

    return call


_SAME_NAME = """Abs Add Cos Erf Exp Greater Less Log MatMul Mul Neg Reciprocal Relu Sigmoid Sin Sqrt
    Sub Tanh Where"""

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _direct(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "ArgMax": arg_max,
    "Attention": attention,
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Cast": lambda x, *, to: x.to(_TYPES[to]),
    "Clip": clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": conv,
    "ConvRelu": conv_relu,
    "Div": divide,
    "Equal": _direct(torch.eq),
    "Expand": expand,
    "Flatten": lambda x, *, axis=1: x.reshape(prod(x.shape[:axis]), -1),
    "Gather": gather,
    "Gelu": _direct(F.gelu),
    "Gemm": gemm,
    "GridSample": grid_sample,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": _direct(F.hardswish),
    "Identity": lambda x: x,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Linear": linear,
    "Max": _direct(torch.maximum),
    "MaxPool": max_pool,
    "Min": _direct(torch.minimum),
    "Pad": pad,
    "Pow": lambda x, exponent: torch.pow(x, exponent).to(x.dtype),
    "ReduceL2": _reduction(lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": reshape,
    "Slice": cut,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Split": split,
    "Squeeze": squeeze,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": unsqueeze,
}
