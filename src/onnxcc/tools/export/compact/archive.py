"""The compact weights, and the tables that say how each packed buffer is made from them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from onnxcc.base.dtypes import BFLOAT16, FLOAT32, FLOATS, UINT32, Array, DType
from onnxcc.compiler.codegen import Generated
from onnxcc.compiler.codegen.tables import weight_pieces
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.kernels import Kernel
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.compiler.passes.select_kernels import Cheapest
from onnxcc.compiler.schedule import BandedCalls, Call, KernelCall
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Tensor
from onnxcc.loops.control import items_of
from onnxcc.loops.structures import Dequantized
from onnxcc.tools.export.compact.encodings import Encoding, encode
from onnxcc.tools.export.compact.layouts import Layout, find_layout
from onnxcc.tools.export.compact.loop_nests import Nest, Stride, fold

_FEWEST_BYTES = 512  # a smaller buffer ships as it is
_NEST_BYTES = 100  # about what a nest takes in the tables
_STACK_BYTES = 1536  # for the frames of `pack.c.in`, without the weights that it holds
_ABSENT = -1


class Place(NamedTuple):
    """In the packed buffer, in the stored weights, among their columns and in the mixing matrix."""

    target: int
    source: int
    column: int = 0
    row: int = 0


class Loops(NamedTuple):
    start: Place
    loops: list[tuple[int, Place]]  # each one's count and strides, the innermost first


class Part(NamedTuple):
    """Fills some of one packed buffer. Offsets count bytes. `pack.c.in` describes the fields."""

    name: str
    nests: list[Loops]
    target: int
    source: int
    target_type: str = "words"
    source_type: str = "words"
    steps: int = _ABSENT
    offsets: int = _ABSENT
    scales: int = _ABSENT
    mixing: int = _ABSENT
    factors: int = _ABSENT
    taps: int = 1
    tap_stride: int = 0
    columns: int = 0


class CompactChooser(Cheapest):
    """Passes over paired products, whose every packed weight depends on all the others."""

    def __call__(self, tensor: Tensor, kernels: Sequence[Kernel]) -> Kernel:
        def balances(kernel: Kernel) -> bool:
            return bool((panels := getattr(kernel, "panels", None)) and panels.spec.balances)

        return super().__call__(tensor, [kernel for kernel in kernels if not balances(kernel)])


def quantization_scales(facts: Facts) -> list[Array]:
    """The scales of the model's quantized constants. Call this before lowering."""
    tensors = (t for t in items_of(facts.scope.root) if isinstance(t, Tensor) and t.foldable)
    forms = (t.structure for t in tensors if isinstance(t.structure, Dequantized))
    scales = (form.scale.numpy().astype(FLOAT32).ravel() for form in forms if form.scale)
    return list({scale.tobytes(): scale for scale in scales if scale.size}.values())


class Archive:
    """Writes the compact weights to a file. Equal arrays are stored once."""

    def __init__(self, generated: Generated, scales: Sequence[Array], file: BinaryIO) -> None:
        self._file, self._scales, self._stored = file, scales, dict[bytes, int]()
        self.parts: list[Part] = []
        makers = {
            buffer: (body, name)
            for body in _kernel_calls(generated.calls)
            if body.kernel.problem.weights is not None
            for name, buffer in body.workspace.items()
        }
        for buffer, offset in generated.tables.weights.items():
            content = np.frombuffer(b"".join(weight_pieces(buffer)), np.uint8)
            words, parts = padded(content, 0, 4).view(UINT32), None
            if content.nbytes >= _FEWEST_BYTES and buffer in makers:
                parts = self._derived(words, offset, *makers[buffer])
            elif content.nbytes >= _FEWEST_BYTES and buffer.dtype == FLOAT32:
                parts = self._narrowed(buffer, words.view(FLOAT32), offset)
            if parts is None and len(words):
                whole = Loops(Place(0, 0), [(len(words), Place(1, 1))])
                parts = [Part(buffer.name, [whole], offset, self._store(words))]
            self.parts += parts or ()

    @property
    def most_taps(self) -> int:
        return max((part.taps for part in self.parts), default=1)

    @property
    def stack_bytes(self) -> int:
        """At most, for packing, which holds 16 floats for each tap."""
        return _STACK_BYTES + 64 * self.most_taps

    def _store(self, array: Array | None) -> int:
        if array is None:
            return _ABSENT
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if (key := hashlib.sha256(data).digest()) not in self._stored:
            self._stored[key] = self._file.tell()
            self._file.write(data)
            self._file.write(bytes(-len(data) % 4))
        return self._stored[key]

    def _part(self, name: str, nests: list[Loops], at: int, dtype: DType, form: Encoding) -> Part:
        source, steps, offsets = map(self._store, form)
        return Part(name, nests, at, source, str(dtype), str(form.stored.dtype), steps, offsets)

    def _narrowed(self, buffer: Buffer, values: Array, offset: int) -> list[Part] | None:
        """A float32 constant that was narrower in the model, with a scale by column or by row."""
        columns = buffer.shape[-1]
        assert isinstance(columns, int)
        rows = len(values) // columns
        for shape, by_row in (((1, rows, columns), 0), ((rows, columns, 1), 1)):
            if (form := encode(values.reshape(shape), self._scales)).bytes < values.nbytes:
                loops = [
                    (columns, Place(1, 1, 1 - by_row)),
                    (rows, Place(columns, columns, by_row)),
                ]
                return [self._part(buffer.name, [Loops(Place(0, 0), loops)], offset, FLOAT32, form)]
        return None

    def _derived(self, words: Array, offset: int, body: KernelCall, name: str) -> list[Part] | None:
        """A kernel's buffer as its weights rearranged, and the remaining words as they are."""
        kernel, epilogue, weights = body.kernel, body.epilogue, body.kernel.problem.weights
        assert weights is not None
        mixing, columns = kernel.mixing(name), weights.shape[-1]
        groups = len(weights) if weights.ndim > 2 else 1
        values = weights.reshape(groups, -1, columns)
        products, taps = (1, 1) if mixing is None else mixing.shape
        depth = values.shape[1] // taps
        shape = weights.shape if mixing is None else (groups, products, 1, depth, columns)
        if 2 * words.nbytes < values.size:
            return None  # it is too small to hold them, as a bias is
        if (layout := find_layout(kernel, epilogue, name, shape, weights.dtype)) is None:
            return None

        def compared(scale: Array | None) -> _Match:
            scaled = values if scale is None else values * scale.reshape(groups, 1, columns)
            mixed = scaled if mixing is None else mixing @ scaled.reshape(groups, taps, -1)
            return _match(words, layout, mixed.reshape(groups, products, depth, columns), scale)

        match = compared(epilogue.scale)
        if epilogue.scale is not None and not match.right.all():  # it may scale its sums instead
            match = max(match, compared(None), key=lambda each: each.right.sum())
        targets, sources = layout.targets[match.right], layout.sources[match.right]
        keys = _Keys(groups, products, taps, depth * columns, columns)
        nests = [keys.loops(nest) for nest in fold(targets, keys.of(sources))]
        rest = words.copy()
        rest.view(f"u{layout.dtype.itemsize}")[targets] = 0
        places = np.flatnonzero(rest)
        literal = [
            _Keys(1, 1, 1, len(places), 1).loops(n) for n in fold(places, np.arange(len(places)))
        ]
        if len(nests + literal) * _NEST_BYTES + 8 * len(places) > 2 * words.nbytes:
            return None
        if (form := encode(values, self._scales)).bytes > 1.5 * words.nbytes:
            return None  # the kernel has rounded them to a narrower type
        label = f"{kernel.name}, {name}"
        part = self._part(label, nests, offset, layout.dtype, form)._replace(
            scales=self._store(match.scale),
            mixing=self._store(mixing),
            factors=self._store(match.factors),
            taps=taps,
            tap_stride=depth * columns,
            columns=groups * columns,
        )
        return [*self._literal(label, literal, offset, rest[places]), part]

    def _literal(self, label: str, nests: list[Loops], offset: int, words: Array) -> list[Part]:
        """Powers of two, such as a kernel's own scales, lose nothing as bfloat16."""
        if not len(words):
            return []
        if (words & 0x7FFFFF).any():
            return [Part(label, nests, offset, self._store(words))]
        return [
            self._part(
                label, nests, offset, FLOAT32, Encoding(words.view(FLOAT32).astype(BFLOAT16))
            )
        ]


def _kernel_calls(calls: Sequence[Call]) -> Iterator[KernelCall]:
    for call in calls:
        if isinstance(call.body, BandedCalls):
            yield from _kernel_calls(call.body.calls)
        elif isinstance(call.body, KernelCall):
            yield call.body


class _Match(NamedTuple):
    right: Array  # for each element of the layout, whether it holds what the layout says
    scale: Array | None
    factors: Array | None  # [products, groups, columns]: powers of two that the kernel has applied


def _match(words: Array, layout: Layout, values: Array, scale: Array | None) -> _Match:
    """Compare a buffer with its `values`, which are [groups, products, depth, columns]."""
    with np.errstate(all="ignore"):
        actual, factors = words.view(layout.dtype)[layout.targets].astype(FLOAT32), None
        if layout.dtype in FLOATS:
            found = np.zeros(values.shape, FLOAT32)
            found.ravel()[layout.sources[::-1]] = actual[::-1]
            ratios = abs(found).sum(2, keepdims=True) / abs(values).sum(2, keepdims=True)
            powers = np.exp2(np.rint(np.nan_to_num(np.log2(ratios), posinf=0, neginf=0)))
            if (powers != 1).any():
                values, factors = values * powers, powers[:, :, 0].swapaxes(0, 1).astype(BFLOAT16)
        expected = values.astype(layout.dtype).astype(FLOAT32).ravel()[layout.sources]
        right = actual == expected
        if values.shape[1] > 1:  # taps may have been added in another order
            places = -20 if layout.dtype == FLOAT32 else -10
            near = abs(actual - expected) <= 2.0**places * abs(values).max()
            # Of two elements that claim one weight, one is something else that must keep its bits.
            right |= near & (np.bincount(layout.sources) == 1)[layout.sources]
    return _Match(right, scale, factors)


class _Keys(NamedTuple):
    """Joins a weight's source, column and row into one number that keeps their strides."""

    groups: int
    products: int
    taps: int
    tap_stride: int
    columns: int

    @property
    def _radices(self) -> tuple[int, int]:
        """Each is twice its range, so that no two different strides give the same difference."""
        return 2 * self.groups * self.taps * self.tap_stride + 1, 2 * self.groups * self.columns

    def of(self, numbers: Array) -> Array:
        """For elements of the mixed weights, which are [groups, products, depth, columns]."""
        (sources, columns), within = self._radices, np.arange(self.tap_stride)
        group, row = np.arange(self.groups)[:, None, None], np.arange(self.products)[:, None]
        outer = (
            row * columns + group * self.columns
        ) * sources + group * self.taps * self.tap_stride
        keys: Array = (outer + (within % self.columns * sources + within)).ravel()[numbers]
        return keys

    def _place(self, target: int, key: int) -> Place:
        rest, source = divmod(key, self._radices[0])
        row, column = divmod(rest, self._radices[1])
        return Place(target, source, column, row)

    def loops(self, nest: Nest) -> Loops:
        """Those that go over the same weights again come just outside the innermost."""
        start = self._place(nest.target, nest.key)

        def strides(loop: Stride) -> tuple[int, Place]:
            end = self._place(nest.target + loop.target, nest.key + loop.key)
            return loop.turns, Place(*(b - a for a, b in zip(start, end)))

        loops = list(map(strides, nest.loops))
        inner = loops.pop(0) if loops and not loops[0][1].row else (1, Place(0, 0))
        return Loops(start, [inner, *sorted(loops, key=lambda loop: loop[1].source != 0)])
