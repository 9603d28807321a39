"""A graph's attention and GELU as one operator each, which both GPU engines have a kernel for.

Unfused, a ViT's batch of 32 at 448 px writes and reads 400 MB of attention weights in every block,
and its GELU takes five passes over 100 MB. The shipped file stays standard ONNX: this form is
derived from it on loading.
"""

import logging
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern

logger = logging.getLogger(__name__)

_CONTRIB = "com.microsoft"


def _attention_steps(op: Any, tokens: Any, weight: Any, bias: Any) -> Any:
    """As `fgvc_export.graph.blocks.PlainAttention` is written."""
    parts = op.Split(op.Add(op.MatMul(tokens, weight), bias), pattern.ANY_VALUE, axis=2, _outputs=3)
    query, key, value = (
        op.Transpose(op.Reshape(part, pattern.ANY_VALUE), perm=order, _outputs=[name])
        for part, name, order in zip(
            parts,
            ("query", "key", "value"),
            ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]),
            strict=True,
        )
    )
    mixed = op.MatMul(op.Softmax(op.MatMul(query, key), axis=3), value)
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), pattern.ANY_VALUE)


def _attention(op: Any, tokens: Any, weight: Any, bias: Any, query: Any, **_: Any) -> Any:
    heads = query.shape[1]
    return op.Attention(tokens, weight, bias, num_heads=heads, scale=1.0, _domain=_CONTRIB)


def _gelu_steps(op: Any, x: Any) -> Any:
    root_of_two = pattern.Constant(2**0.5, rel_tol=1e-3)  # It may be in FP16.
    return op.Mul(x, op.Mul(0.5, op.Add(op.Erf(op.Div(x, root_of_two)), 1.0)))


_RULES = pattern.RewriteRuleSet(
    [
        pattern.RewriteRule(_attention_steps, _attention),
        pattern.RewriteRule(_gelu_steps, lambda op, x: op.Gelu(x, _domain=_CONTRIB)),
    ]
)


def fused_model(path: Path) -> ir.Model:
    model = ir.load(path)
    _RULES.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    weights = (node.outputs[0] for node in model.graph if node.op_type == "Softmax")
    if any(value.shape and len(value.shape) == 4 for value in weights):
        logger.warning(
            "The attention in %s cannot be fused, so it is slow on a GPU. If an earlier fgvc "
            "exported it, export the run again to a new --out.",
            path,
        )
    return model
