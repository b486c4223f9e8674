"""Stores in float16 those tensors that are clamped to a small range, as after a ReLU6.

They cannot overflow, and the float16 kernels on both sides are spared the conversions. Every other
tensor stays in float32, whatever the precision.
"""

from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT16, FLOAT32
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.kernels import Kernel
from onnxcc.compiler.kernels.candidates import clamping_in_float16, reading_float16
from onnxcc.compiler.kernels.half import LOUDEST, Limits
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.passes.requantize import unclamped
from onnxcc.compiler.schedule import Compute, Schedule, Step, walk
from onnxcc.loops import Tensor

_NARROWEST = 2**-2  # a range, under which too much of it would be subnormal


def store_in_float16(schedule: Schedule) -> None:
    if schedule.target.precision != "half" or "half" not in schedule.target.isa.multiplies:
        return
    users: dict[Buffer, dict[Step | None, None]] = {each: {None: None} for each in schedule.outputs}
    for step in walk(schedule.steps):
        for buffer in schedule.buffers(step):
            users.setdefault(buffer, {})[step] = None
    for step in walk(schedule.steps):
        if not isinstance(step, Compute) or step.tensor.dtype != FLOAT32:
            continue
        tensor, (_, low, high) = step.tensor, unclamped(step.value)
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
    if not product or not product.folds or unclamped(value)[0] is not sums_of(FLOAT32):
        return
    small = product.bias is None or np.abs(product.bias).max() <= LOUDEST
    if small and (kernel := clamping_in_float16(product.kernel, schedule.target, limits)):
        step.value, step.product = sums_of(FLOAT16), replace(product, kernel=kernel, dtype=FLOAT16)
