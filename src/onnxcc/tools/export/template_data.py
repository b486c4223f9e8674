"""The facts about a model that the templates of a project's header and README print."""

from collections.abc import Iterable
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType, storage_type
from onnxcc.compiler.codegen.text import identifier
from onnxcc.compiler.memory.capacities import sizes_behind
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Check, Size, is_plan_time

_LONGEST = 160  # characters of a requirement that are printed


class Entry(NamedTuple):
    """An input or output. `label` is its name in C."""

    name: str
    label: str
    dtype: DType
    element: str
    rank: int
    shape: str
    data_dependent: bool  # whether only a run gives its shape

    @property
    def code(self) -> str:
        """The kind of element as .npy files spell it, with V for the types that they lack."""
        lacking = (dtypes.BFLOAT16, *dtypes.MINIFLOATS, dtypes.INT4, dtypes.UINT4)
        return "V" if self.dtype in lacking else self.dtype.kind


def entries(tensors: Iterable[tuple[str, Tensor]]) -> list[Entry]:
    found: dict[str, Entry] = {}
    for position, (name, tensor) in enumerate(tensors):
        label = identifier(name).upper() or str(position)
        while label in found:
            label = f"{label}_{position}"
        shape, data_dependent = (
            symbolic.show_shape(tensor.shape),
            not all(map(is_plan_time, tensor.shape)),
        )
        element = storage_type(tensor.dtype)
        found[label] = Entry(name, label, tensor.dtype, element, tensor.rank, shape, data_dependent)
    return list(found.values())


def symbols(tensors: Iterable[Tensor], more: Iterable[Size]) -> list[Size]:
    """The symbols in the tensors' shapes, and `more`, in order of creation."""
    sizes = sizes_behind(dim for tensor in tensors for dim in tensor.shape) | set(more)
    return sorted(sizes, key=lambda size: size.serial)


def requirements(schedule: Schedule) -> list[str]:
    """The plan-time checks, each as its message with the symbolic sizes filled in."""
    lines = []
    for check in schedule.planning:
        if isinstance(check, Check) and check.origin.op_type != "input" and not check.choice:
            line = f"{check.origin} {check.message.format(*map(symbolic.show, check.values))}"
            lines.append(line if len(line) <= _LONGEST else f"{line[:_LONGEST]}...")
    return list(dict.fromkeys(lines))


def cases(checks: Iterable[Check]) -> list[str]:
    """The assumptions that were compiled in. In process, violating one causes a recompile."""
    return list(
        dict.fromkeys(f"{check.origin} {check.message}" for check in checks if check.choice)
    )
