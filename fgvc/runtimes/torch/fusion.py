"""Chains of ONNX operators for which torch has one kernel. Each spares passes over a whole map."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern

from fgvc.runtimes.attention import with_fused_attention

_OURS = "fgvc"


def _gelu_steps(op: Any, x: Any) -> Any:
    root_of_two = pattern.Constant(2**0.5, rel_tol=1e-3)  # It may be in FP16.
    return op.Mul(x, op.Mul(0.5, op.Add(op.Erf(op.Div(x, root_of_two)), 1.0)))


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
        pattern.RewriteRule(_gelu_steps, lambda op, x: op.Gelu(x, _domain=_OURS)),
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


def fused_model(path: Path) -> ir.Model:
    model, _ = with_fused_attention(path)
    _RULES.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    return model
