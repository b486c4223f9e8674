"""Operators that are out of scope. The error for each says what to do instead."""

from dataclasses import dataclass
from typing import NoReturn

from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.ops.registry import op


@dataclass(frozen=True)
class Refusal:
    """A registry entry that raises an error when a model uses the operator."""

    reason: str

    def __call__(self, *inputs: object, **attributes: object) -> NoReturn:
        raise UnsupportedError(self.reason)


_CUT = "cut the graph after it with --input"

op("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")(
    Refusal(f"works on strings, which onnxcc does not support; {_CUT}")
)
op("ImageDecoder")(Refusal(f"decodes images, which onnxcc does not do; {_CUT} and pass pixels"))
op("Adagrad", "Adam", "Gradient", "Momentum", domain="ai.onnx.preview.training")(
    Refusal("is for training, which onnxcc does not do; export the model for inference")
)
op(
    *("AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"),
    *("ReorderInput", "ReorderOutput", "Upsample"),
    domain="com.microsoft.nchwc",
)(
    Refusal(
        "has a layout that onnxruntime chose for one processor; "
        "use the original model, or save it at ORT_ENABLE_EXTENDED"
    )
)
