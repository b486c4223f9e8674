"""Parses bytes into a ModelProto, or says what kind of file they are instead."""

import re

import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from onnxcc.base.errors import ModelError, quote
from onnxcc.frontend.graph.protos import too_deep

_EXPORT = "Export the model to ONNX first."
_UNPACK = "Unpack it and name the .onnx file inside."
LFS_POINTER = rb"version https://git-lfs"
_OTHER_FILES = (
    (LFS_POINTER, "a Git LFS pointer", 'Run "git lfs pull" to fetch the real file.'),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", "an HTML page",
     "Download the file itself, by its raw link."),
    (rb"\s*(<\?xml[^>]*>\s*)?<net\b", "an OpenVINO IR file", "Use the ONNX file it came from."),
    (rb"\s*<\?xml", "an XML document", "Download the model again."),
    (rb"PK\x03\x04.{,200}\.pkl", "a PyTorch checkpoint (a zip archive)", _EXPORT),
    (rb"PK\x03\x04.{,200}\.npy", "a NumPy .npz archive", "Name the model first, then its data."),
    (rb"PK\x03\x04", "a zip archive", _UNPACK),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!", "a compressed archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb".{4}TFL3", "a TensorFlow Lite (TFLite) model", _EXPORT),
    (rb".{4}ORTM", "an onnxruntime .ort model", "Use the ONNX file it came from."),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _EXPORT),
    (rb"GGUF", "a GGUF model", _EXPORT),
    (rb'.{4}\0{4}\{"', "a safetensors file", _EXPORT),
    (rb"\x93NUMPY", "a NumPy array", "Name the model first, then its data."),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "Name the model first, then its data."),
    (rb'\s*[\[{]\s*["{]', "a JSON file", "Name the .onnx file."),
    (rb"\s*(ir_version:|<\s*ir_version)", "ONNX in text form", "Save it with onnx.save."),
    (rb"\x0a.{,200}\x12.(Placeholder|Const)|\x08\x01\x12.{,200}serve", "a TensorFlow graph",
     _EXPORT),
)  # fmt: skip
_PROSE_FIELDS = {"doc_string", "producer_name", "producer_version", "denotation", "key", "value"}


def parse(data: bytes) -> onnx.ModelProto:
    """Decode a model, and check that its strings are UTF-8."""
    if not data:
        raise ModelError("the file is empty. Download or export it again.")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        if re.search("depth|recursion", str(error), re.IGNORECASE):
            raise too_deep() from error
        raise _not_a_model(data) from error
    if not model.HasField("graph"):
        raise _not_a_model(data)
    _check_text(model)
    return model


def _not_a_model(data: bytes) -> ModelError:
    for pattern, kind, remedy in _OTHER_FILES:
        if re.match(pattern, data[:1024], re.DOTALL):
            return ModelError(f"this is {kind}, not an ONNX model. {remedy}")
    if data[0] == 0x08:  # The tag of ir_version, which writers put first.
        return ModelError(
            f"the file starts like an ONNX model but is truncated or damaged ({len(data):,} "
            "bytes). Download or copy it again."
        )
    return ModelError("this is not an ONNX model, or it is damaged or truncated. Check the file.")


def _check_text(message: Message) -> None:
    """Refuse names that are not UTF-8, which protobuf gives as bytes, and repair doc strings."""
    if isinstance(message, onnx.TensorProto):  # ListFields would copy the weights.
        names = ("name", "doc_string", "external_data", "metadata_props")
        fields = [(message.DESCRIPTOR.fields_by_name[n], getattr(message, n)) for n in names]
    else:
        fields = message.ListFields()
    for field, content in fields:
        if field.type == field.TYPE_MESSAGE:
            for child in [content] if isinstance(content, Message) else content:
                _check_text(child)
        elif field.type == field.TYPE_STRING and not isinstance(content, str):
            for text in [content] if isinstance(content, bytes) else content:
                if isinstance(text, str):
                    continue
                if field.name not in _PROSE_FIELDS:
                    raise ModelError(
                        f"the name {quote(text[:80].decode(errors='backslashreplace'))} is not "
                        "UTF-8, so the file is damaged. Download or export it again."
                    )
                setattr(message, field.name, text.decode(errors="replace"))
