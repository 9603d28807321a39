"""Chains of ONNX operators for which torch has one kernel. Each spares passes over a whole map."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern

from fgvc.runtimes.gpu.fusion import fused_model

_OURS = "fgvc"


def _is_linear(_: object, weight: Any, bias: Any, **__: Any) -> bool:
    constant = weight.const_value is not None and bias.const_value is not None
    return constant and len(weight.shape) == 2 and bias.shape == weight.shape[1:]


def _convolution(op: Any, x: Any, weight: Any, bias: Any) -> Any:
    return op.Conv(x, weight, bias, _outputs=["convolved"])


def _conv_relu(op: Any, x: Any, weight: Any, bias: Any, convolved: Any, **rest: Any) -> Any:
    attributes = convolved.producer().attributes
    return op.ConvRelu(x, weight, bias, *rest.values(), **attributes, _domain=_OURS)


_RULES = pattern.RewriteRuleSet(
    [
        pattern.RewriteRule(
            lambda op, x, weight, bias: op.Add(op.MatMul(x, weight), bias),
            lambda op, x, weight, bias: op.Linear(x, weight, bias, _domain=_OURS),
            _is_linear,
        ),
        pattern.RewriteRule(
            lambda op, x, weight, bias: op.Relu(_convolution(op, x, weight, bias)), _conv_relu
        ),
        pattern.RewriteRule(
            lambda op, x, weight, bias, shortcut: op.Relu(
                op.Add(_convolution(op, x, weight, bias), shortcut)
            ),
            _conv_relu,
            lambda _, convolved, shortcut, **__: (
                shortcut.shape is not None and shortcut.shape == convolved.shape
            ),
        ),
    ]
)


def model_for_torch(path: Path) -> ir.Model:
    model = fused_model(path)
    _RULES.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    return model
