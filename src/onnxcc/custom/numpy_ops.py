"""Operators whose work is done by a user's NumPy function, which the generated C calls back.

A node makes two calls. The first runs the function and reports the sizes of what it returned; once
the arena has room for those, the second copies the results in. The callback's address reaches the
C as an extra input, so each run has callbacks of its own and the library keeps no state.
"""

import ctypes
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.arrays import kind_of
from onnxcc.base.dtypes import FLOAT32, INT64, INTEGERS, SUPPORTED, Array, DType
from onnxcc.base.errors import UsageError
from onnxcc.base.variant import Kinds, ResultTypeMismatch
from onnxcc.custom import validation
from onnxcc.custom.c import checked, dense, invocations, invoke
from onnxcc.frontend.graph.protos import Names
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Tensor
from onnxcc.loops.scalar import as_dim
from onnxcc.loops.scope import Define, Origin, current_scope
from onnxcc.loops.tensor import SMALL
from onnxcc.symbolic import Dim

_SAMPLE = 1 << 24  # the most elements of a sample input
_UNKNOWN = -1  # in place of a size that the function decides
_COMPUTE, _STORE = 0, 1
_MEMORY = ctypes.c_char * limits.MAX_TENSOR_BYTES  # one type, as one for each size is slow to make
_HOOK = ctypes.CFUNCTYPE(
    None,
    ctypes.c_int64,
    ctypes.POINTER(ctypes.c_int64),
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_int),
)
# The status is not the callback's return value, which is garbage if an interrupt cuts it short.
_CALLER = """\
static int {name}(const int64_t *hook, int64_t phase, const int64_t *sizes{parameters}) {{
    const void *const data[] = {{{pointers}NULL}};
    int status = 1;
    ((void (*)(int64_t, const int64_t *, const void *const *, int *))(intptr_t)*hook)(
            phase, sizes, data, &status);
    return status;
}}
"""


@dataclass
class PythonCall:
    """One node's use of a NumPy function. `arguments` holds Tensors where a run has arrays."""

    origin: Origin
    function: Callable[..., Any]
    arguments: list[Any]
    keywords: dict[str, Any]
    outputs: int
    hook: Tensor
    kinds: Kinds = ()
    has_shape_function: bool = False  # whether `kinds` comes from a shape function

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self.arguments if isinstance(each, Tensor)]

    def callback(self) -> Callback:
        return Callback(self)

    def compute(self, arrays: Sequence[Array]) -> list[Array]:
        rest = iter(arrays)
        given = [next(rest) if isinstance(each, Tensor) else each for each in self.arguments]
        try:
            returned = self.function(*given, **self.keywords)
            values = returned if isinstance(returned, tuple) else (returned,)
            results = [np.asarray(value) for value in values[: self.outputs]]
        except Exception as error:
            reason = validation.exception_text(error)
            raise UsageError(f"{self.origin} has a NumPy function that raised {reason}") from error
        if len(results) < self.outputs:
            raise self.fault(f"{len(results)} of its {self.outputs} outputs", "Return a tuple")
        for value, result in zip(values, results):
            if result.dtype not in SUPPORTED or result.ndim > limits.MAX_RANK:
                what = f"an array of {result.dtype}" if value is result else type(value).__name__
                raise self.fault(what, "Return arrays of numbers or booleans")
        return results

    def fault(self, returned: str, remedy: str) -> UsageError:
        return UsageError(f"{self.origin} has a NumPy function that returned {returned}. {remedy}.")


class Callback:
    """The C callback for one run. An exception cannot cross C, so it is saved in `raised`."""

    def __init__(self, call: PythonCall) -> None:
        exchange = self._exchange = _Exchange(call)  # separate, so no cycle keeps arrays alive
        self._hook = _HOOK(exchange.respond)
        self.address = np.frombuffer(self._hook, np.intp).astype(INT64).reshape(())

    @property
    def raised(self) -> BaseException | None:
        return self._exchange.raised


class _Exchange:
    def __init__(self, call: PythonCall) -> None:
        self._call = call
        self._results: list[Array] = []
        self.raised: BaseException | None = None

    def respond(self, phase: int, sizes: Any, data: Any, status: Any) -> None:
        try:
            if phase == _COMPUTE:
                self._compute(sizes, data)
            else:
                for k, (result, (dtype, _)) in enumerate(zip(self._results, self._call.kinds)):
                    _view(data[k], result.shape, np.dtype(dtype))[...] = result
            status[0] = 0
        except BaseException as error:
            self.raised = error

    def _compute(self, sizes: Any, data: Any) -> None:
        call, tensors = self._call, self._call.tensors
        numbers = map(sizes.__getitem__, itertools.count())
        # Copies, since the function may change its arguments or keep them.
        arrays = [
            _view(data[k], list(itertools.islice(numbers, tensor.rank)), tensor.dtype).copy()
            for k, tensor in enumerate(tensors)
        ]
        self._results = results = call.compute(arrays)
        if not call.has_shape_function and (kinds := _kinds(results)) != call.kinds:
            raise ResultTypeMismatch(str(call.origin), kinds)
        for result, (dtype, rank) in zip(results, call.kinds):
            shape = list(itertools.islice(numbers, rank))
            agrees = result.ndim == rank and kind_of(result.dtype) == kind_of(np.dtype(dtype))
            if not agrees or any(n not in (_UNKNOWN, m) for n, m in zip(shape, result.shape)):
                promise = ", ".join("?" if size == _UNKNOWN else str(size) for size in shape)
                raise call.fault(
                    f"{result.dtype}{list(result.shape)} where its shape function gave "
                    f"{dtype}[{promise}]",
                    "Make the two agree",
                )
        found = [size for result in results for size in result.shape]
        _view(data[len(tensors)], [len(found)], INT64)[...] = found


def _view(address: int | None, shape: Sequence[int], dtype: DType) -> Array:
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    memory = memoryview(_MEMORY.from_address(address or 0))
    return np.frombuffer(memory, np.uint8, size).view(dtype).reshape(shape)


def _kinds(arrays: Sequence[Array]) -> Kinds:
    return tuple((array.dtype.name, array.ndim) for array in arrays)


def _sample(tensor: Tensor) -> Array:
    """A stand-in at the nominal sizes: ones, except for values that follow from shapes."""
    if tensor.is_constant:
        return tensor.numpy().copy()
    array = np.ones([max(symbolic.nominal(size), 0) for size in tensor.shape], tensor.dtype)
    if tensor.dtype in INTEGERS and tensor.static_shape is not None and array.size <= SMALL:
        for position, value in enumerate(tensor.items()):
            if (dim := as_dim(value)) is not None:
                array.flat[position] = symbolic.nominal(dim)
    return array


def _trial_call(call: PythonCall) -> list[Array] | None:
    if any(tensor.nominal_size > _SAMPLE for tensor in call.tensors):
        return None
    try:
        with np.errstate(all="ignore"):
            return call.compute([_sample(tensor) for tensor in call.tensors])
    except UsageError:  # the function may only be refusing the made-up values
        return None


def _call_back(
    call: PythonCall,
    phase: int,
    sizes: Sequence[Dim],
    tensors: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Dim], DType]],
) -> list[Tensor]:
    count = len(tensors) + len(results)
    name = f"call_python_{count}"
    text = _CALLER.format(
        name=name,
        parameters="".join(f", const void *p{k}" for k in range(count)),
        pointers="".join(f"p{k}, " for k in range(count)),
    )
    return invoke(name, [text], [call.hook, phase, tuple(sizes), *tensors], results, call)


def define(
    function: Callable[..., Any],
    shape: Callable[..., Any] | None,
    seen: Mapping[str, Kinds],
    guessed: list[Origin],
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: int,
) -> list[Tensor]:
    """Trace a NumPy operator.

    Its result types come from `shape`, or from earlier runs (`seen`), or from a trial call. Failing
    all those they are guessed, and the node is added to `guessed`.
    """
    scope = current_scope()
    arguments, keywords = validation.bind(function, inputs, attributes, outputs)
    call = PythonCall(scope.origin, function, arguments, keywords, outputs, Tensor((), INT64))
    samples = None
    if shape:
        with validation.users_code():
            expected = [
                checked(each) for each in validation.call(shape, inputs, attributes, outputs)
            ]
        del expected[outputs:]
        call.kinds, call.has_shape_function = (
            tuple((d.name, len(sizes)) for sizes, d in expected),
            True,
        )
    else:
        if str(call.origin) in seen:
            call.kinds = seen[str(call.origin)]
        elif samples := _trial_call(call):
            call.kinds = _kinds(samples)
        else:
            like = [(tensor.dtype.name, tensor.rank) for tensor in call.tensors]
            call.kinds = (like[0] if like else (FLOAT32.name, 0),) * outputs
            guessed.append(call.origin)
        expected = [([None] * rank, np.dtype(dtype)) for dtype, rank in call.kinds]

    promises = [size for sizes, _ in expected for size in sizes]
    numbers = [size for tensor in call.tensors for size in tensor.shape]
    numbers += [_UNKNOWN if size is None else size for size in promises]
    sources = [dense(tensor) for tensor in call.tensors]
    (found,) = _call_back(call, _COMPUTE, numbers, sources, [([len(promises)], INT64)])
    typical = [n for array in samples for n in array.shape] if samples else [16] * len(promises)
    dims = iter([_size(found, k, typical[k]) if n is None else n for k, n in enumerate(promises)])
    results = [([next(dims) for _ in sizes], dtype) for sizes, dtype in expected]
    return _call_back(call, _STORE, (), (), results)


def _size(found: Tensor, position: int, typical: int) -> Dim:
    scope = current_scope()
    meaning = f"found at run time by {scope.origin}"
    size = scope.size(
        "size", meaning, plan_time=False, low=0, limit=limits.MAX_SIZE, nominal=max(typical, 1)
    )
    scope.block.items.append(Define(size, found[position]))
    return size.expr


def python_calls(facts: Facts) -> list[PythonCall]:
    calls = (each.owner for each in invocations(facts) if isinstance(each.owner, PythonCall))
    return list({call.hook: call for call in calls}.values())


def connect(facts: Facts) -> list[PythonCall]:
    """Add a model input for each call's callback address, and return the calls in that order."""
    calls, names = python_calls(facts), Names(facts.inputs)
    for call in calls:
        name = call.hook.name = names.fresh("callback")
        call.hook.is_input = True
        facts.inputs[name], facts.declared[name] = call.hook, ()
    return calls
