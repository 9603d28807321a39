"""An ONNX file as torch modules, one for each batch size, which share its weights.

With the batch size fixed, every shape is known. So all arithmetic on shapes and constants is done
here, once, and a module only launches kernels. That is what a CUDA graph needs.
"""

from collections.abc import Callable
from inspect import signature
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, fx

from fgvc.errors import RuntimeUnavailableError
from fgvc.runtimes.torch.fusion import model_for_torch
from fgvc.runtimes.torch.operators import OPERATORS, Numbers


class _Computed(NamedTuple):
    """A value that depends on the images: its step in the module, and a tensor of its shape."""

    step: fx.Node
    example: Tensor


class Network:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._graph, self._device = model_for_torch(path).graph, device
        if unknown := {node.op_type for node in self._graph} - {*OPERATORS, "Shape", "Constant"}:
            raise RuntimeUnavailableError(
                f"The torch runtime lacks the operator {', '.join(sorted(unknown))}, which "
                f"{path.name} uses. Use the cuda runtime."
            )
        self._weights = {
            value: torch.tensor(value.const_value.numpy())
            for value in self._graph.initializers.values()
            if value.const_value is not None
        }
        self._placed: dict[ir.Value, Tensor] = {}

    @torch.no_grad()
    def module_for(self, batch: int) -> fx.GraphModule:
        """It takes the graph's inputs in order, and returns its outputs by name."""
        steps, constants = fx.Graph(), dict[str, Tensor]()
        values: dict[ir.Value, Tensor | _Computed] = dict(self._weights)
        for number, image in enumerate(self._graph.inputs):
            shape: Any = image.shape
            example = torch.empty(batch, *shape[1:], dtype=torch.uint8, device="meta")
            values[image] = _Computed(steps.placeholder(f"input_{number}"), example)

        def computed(value: ir.Value) -> _Computed:
            if isinstance(found := values[value], _Computed):
                return found
            name = f"constant_{len(constants)}"
            constants[name] = self._on_device(value, found)
            return _Computed(steps.get_attr(name), constants[name].to("meta"))

        for node in self._graph:
            given = [None if value is None else values[value] for value in node.inputs]
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            results: Any
            if node.op_type in ("Shape", "Constant"):
                results = _known(given, **attributes)
            else:
                operator = OPERATORS[node.op_type]
                given = _with_numbers(operator, given, node)
                if any(isinstance(value, _Computed) for value in given):
                    arguments = [
                        computed(value) if isinstance(known, Tensor) and value else known
                        for value, known in zip(node.inputs, given, strict=True)
                    ]
                    results = _add_step(steps, operator, arguments, attributes)
                else:
                    results = operator(*given, **attributes)
            values.update(zip(node.outputs, _as_list(results), strict=True))
        steps.output({str(value.name): computed(value).step for value in self._graph.outputs})
        return fx.GraphModule(constants, steps)

    def _on_device(self, value: ir.Value, tensor: Tensor) -> Tensor:
        if value in self._placed:
            return self._placed[value]
        # Tensor cores want channels last.
        layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
        placed = tensor.to(self._device).contiguous(memory_format=layout)
        if value in self._weights:  # Any other constant may depend on the batch size.
            self._placed[value] = placed
        return placed


def compiled(module: Callable[..., dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
    """With its elementwise steps and norms fused by Inductor. The first call compiles."""
    # A pool of compiling processes would stay for the life of the server.
    return torch.compile(module, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def _known(given: list[Any], start: int = 0, end: int | None = None, **constant: Any) -> Tensor:
    """The value of a `Constant`, or of a `Shape`."""
    if constant:
        (value,) = constant.values()
        return torch.tensor(value.numpy() if hasattr(value, "numpy") else value)
    (tensor,) = given
    return torch.tensor(getattr(tensor, "example", tensor).shape[start:end], dtype=torch.int64)


def _with_numbers(operator: Callable[..., Any], given: list[Any], node: ir.Node) -> list[Any]:
    """Shapes, axes and bounds become Python numbers, since the host needs them."""
    kinds = [parameter.annotation for parameter in signature(operator).parameters.values()]
    for position, (value, kind) in enumerate(zip(given, kinds, strict=False)):
        if kind in (Numbers, Numbers | None) and value is not None:
            if isinstance(value, _Computed):
                raise RuntimeUnavailableError(
                    f"The torch runtime cannot run a {node.op_type} whose shape depends on the "
                    "image. Use the cuda runtime."
                )
            given[position] = value.flatten().tolist()
    return given


def _add_step(
    steps: fx.Graph, operator: Callable[..., Any], arguments: list[Any], attributes: dict[str, Any]
) -> _Computed | list[_Computed]:
    example = operator(*(getattr(value, "example", value) for value in arguments), **attributes)
    inputs = tuple(getattr(value, "step", value) for value in arguments)
    step = steps.call_function(operator, inputs, attributes)
    if isinstance(example, Tensor):
        return _Computed(step, example)
    return [
        _Computed(steps.call_function(getitem, (step, index)), part)
        for index, part in enumerate(example)
    ]


def _as_list(results: Any) -> list[Any]:
    return [results] if isinstance(results, Tensor | _Computed) else list(results)
