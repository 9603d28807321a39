"""A graph's self-attention as one operator, which engines run without writing out its weights.

Unfused, a batch of 32 at 448 px writes and reads 400 MB of them in every block, twice. The shipped
file stays standard ONNX: this form is derived from it on loading.
"""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import pattern


def _steps(op: Any, tokens: Any, weight: Any, bias: Any) -> Any:
    """As `fgvc_export.blocks.PlainAttention` is written."""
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


def _fused(op: Any, tokens: Any, weight: Any, bias: Any, query: Any, **_: Any) -> Any:
    heads = query.shape[1]
    return op.Attention(tokens, weight, bias, num_heads=heads, scale=1.0, _domain="com.microsoft")


def with_fused_attention(path: Path) -> tuple[ir.Model, int]:
    """The file's model, and how many of its blocks were fused."""
    model = ir.load(path)
    count = pattern.RewriteRule(_steps, _fused).apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    return model, count
