"""OrtValue and IOBinding, for memory on the CPU. NumPy is imported late, for a quick start."""

import copy
import ctypes
import dataclasses
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self

from onnxcc.base.errors import InputError, UsageError, nearest, quote
from onnxcc.session.environment import ENVIRONMENT, without_effect
from onnxcc.session.errors import also

if TYPE_CHECKING:
    from onnxcc.base.dtypes import Array, DType

__all__ = [
    "IOBinding", "OrtAllocatorType", "OrtArenaCfg", "OrtDevice", "OrtMemType", "OrtMemoryInfo",
    "OrtValue", "copy_tensors",
]  # fmt: skip


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclasses.dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT


class OrtArenaCfg:
    """Settings for onnxruntime's allocator. onnxcc plans its arena, so they have no effect."""

    def __init__(self, *settings: object) -> None:
        self.settings = settings


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        message = f'onnxcc has no memory on the device {quote(device_type)}. Give "cpu".'
        raise also(UsageError(message), RuntimeError)


class OrtDevice:
    """The CPU. Its type, its id and its vendor's id are all 0."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        _require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_id


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for a type."""
    import numpy as np

    if isinstance(element_type, int):
        import onnx

        element_type = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def _at_address(address: int, shape: Sequence[int], element_type: Any) -> Array:
    import numpy as np

    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(tuple(shape))


def _copy(source: Array, target: Array, what: str) -> None:
    if (source.dtype, source.shape) != (target.dtype, target.shape):
        given, room = (f"{x.dtype}{list(x.shape)}" for x in (source, target))
        message = f"{what} is {given}, and the memory for it is {room}. Give memory that fits it."
        raise also(InputError(message), RuntimeError)
    target[...] = source


class OrtValue:
    """A tensor that shares the memory of a NumPy array; or a sequence, or an optional's None."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        _require_cpu(device_type)
        return cls(numpy_obj if numpy_obj.flags.c_contiguous else numpy_obj.copy())

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        return cls.ortvalue_from_numpy(data.view(_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> Self:
        import numpy as np

        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        import numpy as np

        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not self.is_tensor():
            message = "this OrtValue holds no tensor. Get it from run, as a Python value."
            raise also(UsageError(message), RuntimeError)
        array: Array = self._value
        return array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.numpy().__array__(dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> object:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> object:
        return self.numpy().__dlpack_device__()

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def element_type(self) -> int:
        import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(self.numpy().dtype)

    def data_type(self) -> str:
        import onnx

        if self.is_tensor_sequence():
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return hasattr(self._value, "dtype")

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(hasattr(x, "dtype") for x in self._value)

    def update_inplace(self, data: Any) -> None:
        _copy(unwrapped(data), self.numpy(), "the new value")


def wrapped(value: Any) -> Any:
    """A result as an OrtValue, of onnxruntime's own class where that is what programs see."""
    ours = OrtValue(value)
    if ENVIRONMENT.real and ours.is_tensor() and value.dtype.kind in "biuf":
        return ENVIRONMENT.real.OrtValue.ortvalue_from_numpy(value)
    return ours


def unwrapped(value: Any) -> Any:
    """What an OrtValue of either class holds, without a copy. Anything else stays as it is."""
    if isinstance(value, OrtValue):
        return value._value
    if hasattr(value, "is_sparse_tensor"):
        return _at_address(value.data_ptr(), value.shape(), value.element_type())
    return value


def copy_tensors(src: Sequence[Any], dst: Sequence[Any], stream: object = None) -> None:
    for source, target in zip(src, dst, strict=True):
        _copy(unwrapped(source), unwrapped(target), "a source")


class IOBinding:
    """Inputs, and places for outputs, which `run_with_iobinding` uses. Inputs are not copied."""

    def __init__(self, session: Any) -> None:
        self.session = session
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}  # None where each run makes new memory
        self._results: list[Any] = []

    synchronize_inputs = synchronize_outputs = without_effect

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        known = [each.name for each in self.session.get_inputs()]
        if name not in known and name not in self.session._compiled.optional:
            message = f"the model has no input {quote(name)}.{nearest(name, known)}"
            raise also(InputError(message), RuntimeError)
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self.bind_cpu_input(name, _at_address(buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            message = f"the memory for output {quote(name)} needs its element_type and shape."
            raise also(UsageError(message), ValueError)
        else:
            self.outputs[name] = wrapped(_at_address(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.outputs[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self._results.clear()

    def deliver(self, results: Sequence[Any]) -> None:
        """Put the results of a run, which are in the order of `outputs`, in their places."""
        self._results = []
        for (name, place), result in zip(self.outputs.items(), results):
            if place is not None:
                _copy(result, unwrapped(place), f"output {quote(name)}")
            self._results.append(wrapped(result) if place is None else place)

    def get_outputs(self) -> list[Any]:
        return list(self._results or self.outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(unwrapped(value)) for value in self.get_outputs()]
