"""Adapts float16 kernels to what becomes of their results."""

from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT16, FLOAT32
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.kernels import Kernel
from onnxcc.compiler.kernels.candidates import clamping_in_float16, reading_float16
from onnxcc.compiler.kernels.half import LOUDEST, HalfSpec, Limits
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.kernels.matmul import PackedMatMul
from onnxcc.compiler.passes.requantize import unclamped
from onnxcc.compiler.schedule import Compute, Schedule, Step, walk
from onnxcc.loops import Scalar, Tensor
from onnxcc.loops.rewrite import loads, nodes

_SHORT_CHUNK = 24  # terms, with half the error of the usual length
_NARROWEST = 2**-2  # a range, under which too much of it would be subnormal


def sharpen_logits(schedule: Schedule) -> None:
    """Sum a classifier's logits in short chunks, since Softmax enlarges their rounding errors."""
    steps = [step for step in walk(schedule.steps) if isinstance(step, Compute)]
    powers = (node for step in steps for node in nodes(step.value) if node.op == "decay")
    logits = {load.detail for load in loads(*powers)}
    for step in steps:
        if step.tensor not in logits or not step.product:
            continue
        kernel = step.product.kernel
        if type(kernel) is PackedMatMul and isinstance(spec := kernel.panels.spec, HalfSpec):
            panels = replace(kernel.panels, spec=replace(spec, chunk=_SHORT_CHUNK))
            step.product = replace(step.product, kernel=replace(kernel, panels=panels))


def store_in_float16(schedule: Schedule) -> None:
    """For tensors that are clamped to a small range, as after a ReLU6, and so cannot overflow.

    The kernels on both sides are spared the conversions. Every other tensor stays in float32.
    """
    if schedule.target.precision != "half" or not schedule.target.isa.has_float16:
        return
    users: dict[Buffer, dict[Step | None, None]] = {each: {None: None} for each in schedule.outputs}
    for step in walk(schedule.steps):
        for buffer in schedule.buffers(step):
            users.setdefault(buffer, {})[step] = None
    for step in walk(schedule.steps):
        if not isinstance(step, Compute) or step.tensor.dtype != FLOAT32:
            continue
        tensor, (_, low, high) = step.tensor, _clamp(step.value)
        buffer, peak = schedule.view(tensor).buffer, max(-low, high)
        own = buffer.space is Space.ARENA and tensor not in schedule.parts
        if own and _NARROWEST <= peak <= LOUDEST and tensor not in schedule.exact:
            others = (user for user in users[buffer] if user is not step)
            readers = [(user, _reader(schedule, user, tensor, peak)) for user in others]
            if readers and all(kernel for _, kernel in readers):
                _narrow(schedule, step, (low, high))
                for user, kernel in readers:
                    assert isinstance(user, Compute) and user.product and kernel
                    source = user.product.operands[0]._replace(base=step.tensor)
                    user.product = replace(user.product, kernel=kernel, operands=[source])


def _clamp(value: Scalar) -> tuple[Scalar, float, float]:
    """What is clamped, and its limits. A float16 model has casts on both sides."""

    def uncast(node: Scalar) -> Scalar:
        while node.op == "cast" and {node.dtype, node.args[0].dtype} == {FLOAT16, FLOAT32}:
            node = node.args[0]
        return node

    inner, low, high = unclamped(uncast(value))
    return uncast(inner), low, high


def _reader(schedule: Schedule, step: Step | None, tensor: Tensor, peak: float) -> Kernel | None:
    """A kernel with which a step can read the tensor in float16."""
    if not isinstance(step, Compute) or not (product := step.product) or not product.folds:
        return None
    buffer = schedule.view(tensor).buffer
    reads = [read for read in step.reads() if schedule.view(read.tensor).buffer is buffer]
    if [(read.tensor, read.by_kernel) for read in reads] != [(tensor, True)]:
        return None
    return reading_float16(product.kernel, schedule.target, peak, product.scale, product.bias)


def _narrow(schedule: Schedule, step: Compute, limits: Limits) -> None:
    wide, product = step.tensor, step.product
    view = schedule.view(wide)
    step.tensor = narrow = schedule.temporary(wide, wide.shape, FLOAT16)
    buffer = replace(view.buffer, dtype=FLOAT16)
    schedule.views[narrow] = View(buffer, view.offset, view.strides)
    schedule.fused[narrow] = schedule.fused.get(wide, [wide])
    value, step.value = step.value, step.value.cast(FLOAT16)
    if not product or not product.folds or _clamp(value)[0] is not sums_of(FLOAT32):
        return
    small = product.bias is None or np.abs(product.bias).max() <= LOUDEST
    if small and (kernel := clamping_in_float16(product.kernel, schedule.target, limits)):
        step.value, step.product = sums_of(FLOAT16), replace(product, kernel=kernel, dtype=FLOAT16)
