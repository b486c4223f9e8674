"""Registration in the domain com.microsoft."""

from __future__ import annotations

from functools import partial

from onnxcc.errors import UnsupportedError
from onnxcc.ops.registry import op

microsoft_op = partial(op, domain="com.microsoft")


def refuse_used(**features: object) -> None:
    """Refuse a node that uses any of these inputs or attributes."""
    for name, value in features.items():
        if value:
            raise UnsupportedError(
                f"uses {name}, which onnxcc does not support; "
                "use the model as it was before onnxruntime optimized it"
            )
