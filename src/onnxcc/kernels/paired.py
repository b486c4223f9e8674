"""Float32 products with a third fewer multiplications, for cores that add while they multiply.

Winograd's inner product of 1968 takes two terms for one multiplication and two additions:

    x0 w0 + x1 w1 = (x1 + w0) (x0 + w1) - x0 x1 - w0 w1

The last two products depend on the row alone or the column alone, so they are summed beforehand.
Of every three terms two are paired and one is plain, which fills two adders and two multipliers.

The sums `x + w` keep the digits of both only if both are of one size. So each row and each column
is scaled to a mean square near one, by powers of two, which is exact. Each step along the depth
has a factor as well, which evens out channels of unlike ranges, and whose random sign keeps the
sum of `x0 x1` from growing when all the inputs are positive.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, UINT32, Array, DType
from onnxcc.emit import Function, Space
from onnxcc.emit.ctext import block, function, loop
from onnxcc.kernels.arithmetic import Arithmetic, Matrix
from onnxcc.kernels.interface import padded, round_up, typical
from onnxcc.kernels.rows import Rows
from onnxcc.symbolic import Dim
from onnxcc.target import Target

_CHUNK = 16  # elements of a row in one vector: five triples and one left over
_TOGETHER = 4  # rows that are staged side by side


def is_dense(weights: Array) -> bool:
    """Whether every input reaches most outputs, in weights of [outputs, inputs, ...].

    Paired sums have rounding errors from every input. Those would show in an output that is meant
    to ignore a much larger input, as in a selection or a block matrix.
    """
    reaches = np.any(weights, tuple(range(2, weights.ndim)))
    used = [reaches.any(axis).sum() for axis in (1, 0)]
    counts = (np.count_nonzero(reaches, axis) for axis in (0, 1))
    return all(((n == 0) | (4 * n >= 3 * whole)).all() for n, whole in zip(counts, used))


def can_pair(target: Target) -> bool:
    """With fewer registers the tiles are too small for the loads to keep up."""
    return "zen" in target.extensions


@dataclass(frozen=True)
class _Chunks(Rows):
    """Staged rows as [chunk][row][lane], `stride` apart. Each row's first chunk is its header.

    Staging does too little to hide the time that rows take to arrive. So while the C `fetches`
    holds, the micro-kernel fetches those that come after its `source`.
    """

    source: Rows
    fetches: str = ""

    parameters = "int64_t a_row, uintptr_t coming, uintptr_t coming_row"

    def followed(self, condition: str) -> Rows:
        return self if self.source.buffer.space is Space.LOCAL else replace(self, fetches=condition)

    def arguments(self, out: Function, first: Dim) -> list[str]:
        rows, stride = self.source, out.dim(4 * self.source.stride)
        offset = out.dim(4 * (rows.offset + (rows.count + first) * rows.stride))
        coming = f"{self.fetches} ? (uintptr_t){out.base(rows.buffer)} + (uintptr_t)({offset}) : 0"
        place = out.pointer(self.buffer, first * _CHUNK)
        return [place, out.dim(self.stride), coming if self.fetches else "0", stride]


def _even(depth: Dim) -> Dim:
    """A row never ends with two terms of a triple."""
    return depth + symbolic.equal(depth % _CHUNK % 3, 2)


def _power_of_two(values: Array) -> Array:
    """The nearest, within limits that leave room for a square and a reciprocal."""
    exponents = np.frexp(values * np.float32(2**-0.5))[1]
    return np.asarray(np.exp2(np.where(values > 0, exponents, -126).clip(-126, 126)), FLOAT32)


@dataclass(frozen=True)
class Paired(Arithmetic):
    balances = True

    @property
    def name(self) -> str:
        return "paired"

    @property
    def header(self) -> int:
        return 2

    @property
    def widths(self) -> tuple[int, ...]:
        return 2, 3

    def words(self, depth: int) -> int:
        return self.header + typical(_even(depth))

    def rows(self, vectors: int, most: int = 8) -> int:
        """Two registers go to each vector of weights, two to the row, and two to the sums."""
        return min((self.target.registers - 2 * vectors - 4) // vectors, 10)

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        sums = rows * vectors
        triple = max((1.08 + 0.02 * (vectors - 2)) * sums, 1.75 * (rows + vectors), 9)
        return triple * depth * 5.5 / _CHUNK + 1.5 * sums + 12

    def stages(self, depth: Dim) -> bool:
        return True

    def stage_cycles(self, depth: int) -> float:
        return 4.5 * -(-depth // _CHUNK) + 8

    def staged(self, out: Function, rows: Rows) -> Rows:
        step = (round_up(rows.most, _TOGETHER) | 1) * _CHUNK
        chunks = 1 + -(-int(symbolic.bounds(rows.depth)[1]) // _CHUNK)
        buffer = out.scratch("staged", chunks * step)
        depth = rows.depth if rows.depth % _CHUNK == 0 else _even(rows.depth)
        return _Chunks(buffer, 0, rows.count, rows.most, step, depth, rows)

    def stage(self, out: Function, rows: Rows, staged: Rows, balance: str) -> None:
        sizes = map(out.dim, (rows.count, rows.depth))
        arguments = (*sizes, *rows.arguments(out, 0), balance, *staged.arguments(out, 0)[:2])
        out.line(f"{out.share('pair_rows', _staging_source)}({', '.join(arguments)});")

    def pack(self, weights: Array) -> Matrix:
        depth, columns = weights.shape
        words = np.zeros((self.words(depth), columns), FLOAT32)
        body = words[self.header : self.header + depth]
        peaks = np.maximum(weights.max(0), -weights.min(0))
        scales = _power_of_two(peaks)
        np.multiply(weights, 1 / scales, out=body)
        squares = np.square(body)
        means = squares.mean(0)
        balance = _power_of_two(np.sqrt(squares @ (1 / np.maximum(means, 1e-9)) / columns))
        balance = np.maximum(balance, np.float32(2**-50 if peaks.any() else 1))
        sizes = _power_of_two(np.sqrt(balance**-2 @ squares / depth))
        balance *= np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), depth)
        body *= (1 / balance)[:, None]
        body *= 1 / sizes
        steps = np.arange(depth - 1) % _CHUNK
        firsts = np.flatnonzero((steps % 3 == 0) & (steps < _CHUNK - 1))
        words[0] = -np.einsum("kn,kn->n", body[firsts], body[firsts + 1])
        words[1] = scales * sizes * (peaks > 0)
        return Matrix(words.view(UINT32), padded(balance, 0, _CHUNK))

    def tile(self, rows: Rows, height: int, vectors: int) -> list[str]:
        columns, width = range(vectors), vectors * _CHUNK

        def weights(name: str, term: int) -> str:
            loads = (f"{name}{v} = vheld(vload(w + {term * width + v * _CHUNK}))" for v in columns)
            return f"const vf {', '.join(loads)};"

        def element(r: int, term: int) -> str:
            return f"vheld(vsplat(p[{r * _CHUNK + term}]))"

        def pairs(r: int) -> str:
            sums = (f"s{r}_{v} = vpaired(s{r}_{v}, y, u{v}, x, w{v});" for v in columns)
            return f"{{ const vf x = {element(r, 0)}, y = {element(r, 1)}; {' '.join(sums)} }}"

        def singles(term: int) -> list[str]:
            lines = [weights("z", term)]
            for r in range(height):
                sums = (f"s{r}_{v} = vsingle(s{r}_{v}, x, z{v});" for v in columns)
                lines.append(f"{{ const vf x = {element(r, term)}; {' '.join(sums)} }}")
            return lines

        loads, *ones = singles(2)
        twos = list(map(pairs, range(height)))
        # Mixed, they keep all four units busier. Every row has its pair first, at any height.
        lag = min(2, height) if (height + 3) * vectors + 5 <= self.target.registers else height
        mixed = (line for both in zip(ones, twos[lag:]) for line in both)
        further = [f"PREFETCH(next + {64 * k});" for k in range(1, -(-3 * vectors // 2))]
        triple = [
            *(weights("u", 0), weights("w", 1), *twos[:lag], loads, *mixed, *ones[height - lag :]),
            *("PREFETCH(next);", *block("if (stride > 64)", further)),
        ]
        fetches = [f"PREFETCH(ahead + {r} * coming_row);" for r in range(height)]
        chunk = [
            "const float *p = chunk;",
            f"int64_t n = min64(rest, {_CHUNK});",
            *block("if (coming)", [*fetches, "ahead += 64;"]),
            *loop(f"; n >= 3; n -= 3, p += 3, w += {3 * width}, next += stride", triple),
            *block("if (n)", [*singles(0), f"w += {width};"]),
        ]
        lines = [f"const float *header = a + row * {_CHUNK}, *chunk = header + a_row;"]
        for r in range(height):
            starts = (f"s{r}_{v} = vload(w + {v * _CHUNK}) + header[{r * _CHUNK}]" for v in columns)
            lines.append(f"vf {', '.join(starts)};")
        lines += [
            f"const uintptr_t stride = (pace * {_CHUNK} + 4) / 5;",
            "uintptr_t ahead = coming + (uintptr_t)row * coming_row;",
            f"w += {2 * width};",
            *loop(f"int64_t rest = depth; rest > 0; rest -= {_CHUNK}, chunk += a_row", chunk),
        ]
        for v in columns:
            bias = f"bias ? vload(bias + {v * _CHUNK}) : vsplat(0)"
            lines.append(f"const vf size{v} = vload(panel + {width + v * _CHUNK}), b{v} = {bias};")
        return lines

    def result(self, row: int, vector: int, vectors: int, dtype: DType) -> str:
        return f"s{row}_{vector} * header[{row * _CHUNK + 1}] * size{vector} + b{vector}"

    def repair(self, out: Function, vectors: int, store: str) -> list[str]:
        plain, width = out.share("plain_sums", _plain_source), vectors * _CHUNK
        sums = f"{plain}(depth, header + a_row, a_row, panel + v, {width})"
        redo = f"{store}(c + r * c_row + v, {sums} + (bias ? vload(bias + v) : vsplat(0)));"
        row = [
            f"const float *header = a + (row + r) * {_CHUNK};",
            "if (header[1] >= 0) continue;",
            *loop(f"int v = 0; v < {width}; v += {_CHUNK}", [redo]),
        ]
        return loop("int64_t r = 0; r < height; r++", row)


def _plain_source() -> str:
    weights, element = "vload(w + (k + 2) * width) * vload(w + width)", "a[k / 16 * a_row + k % 16]"
    return function(
        "vf plain_sums(int64_t depth, const float *a, int64_t a_row,\n"
        "        const float *w, int64_t width)",
        [
            "vf sums = vsplat(0);",
            *loop("int64_t k = 0; k < depth; k++", [f"sums += {weights} * {element};"]),
            "return sums;",
        ],
    )


def _staging_source() -> str:
    """A row's header is where its sums start, and then its scale.

    Where the squares leave the range of floats, the scale comes from the magnitudes. A row that is
    too extreme even for that, or is not finite, is copied as it is and has a scale of -1.
    """
    rows, lanes = range(_TOGETHER), range(_CHUNK)
    following = ", ".join(str((lane + 1) % _CHUNK) for lane in lanes)
    neighbours = f"p# += x# * SHUFFLE(x#, x#, {following});"

    def each(pattern: str, separator: str = " ") -> str:
        return separator.join(pattern.replace("#", str(r)) for r in rows)

    def step(load: str) -> list[str]:
        return [
            f"const vf factors = vload(balance + k), {each(f'x# = {load} * factors', ', ')};",
            "last += step;",
            each(f"vstore(last + # * {_CHUNK}, x#); n# += x# * x#;"),
            *each(neighbours, "\n").splitlines(),
        ]

    def again(pattern: str) -> list[str]:
        chunks = "float *to = last; to != staged; to -= step"
        return loop(chunks, each(pattern.replace("@", f"to + # * {_CHUNK}"), "\n").splitlines())

    paired = f"vsums4({each('(vf)((vi)p# & firsts)', ', ')})"
    unusual = [
        f"vf {each('m# = {0}', ', ')};",
        *again("m# += vabs(vload(@));"),
        f"const vf sums = vsums4({each('m#', ', ')}), mean = sums * share;",
        "const vi tame = usual | ((mean > 0x1p-110f) & (mean < 0x1p80f));",
        "size = vselect(usual, size, vselect(tame, (vf)((vu)mean >> 23 << 23), vsplat(1)));",
        "factor = (vf)(0x7f000000u - (vu)size);",
        "size = vselect(tame, size, vselect(sums == 0, vsplat(0), vsplat(-1)));",
        each("p# = vsplat(0);"),
        *again(f"const vf x# = vload(@) * factor[#]; {neighbours}"),
        f"start = vselect(usual, start, vselect(tame, -{paired}, vsplat(0)));",
    ]
    picks = (", ".join([f"{r}, {_CHUNK + r}"] * (_CHUNK // 2)) for r in rows)
    body = [
        f"const float {each('*a# = a + min64(row + #, rows - 1) * a_row', ', ')};",
        f"vf {each('n# = {0}, p# = {0}', ', ')};",
        "float *last = staged;",
        "int64_t k = 0;",
        *loop(f"; k + {_CHUNK} <= depth; k += {_CHUNK}", step("vload(a# + k)")),
        *block("if (k < depth)", step("vload_some(a# + k, depth - k)")),
        f"const vf squares = vsums4({each('n#', ', ')}) * share;",
        "vf size = (vf)(((vu)squares + 0x40000000u) >> 24 << 23); /* half of the exponent */",
        "vf factor = (vf)(0x7f000000u - (vu)size);",
        f"vf start = -{paired} * factor * factor;",
        "const vi usual = (squares > 0x1p-80f) & (squares < 0x1p100f);",
        *block("if (vany(~usual))", unusual),
        *(
            f"vstore(staged + {r * _CHUNK}, SHUFFLE(start, size, {p}));"
            for r, p in enumerate(picks)
        ),
        *again("vstore(@, vload(@) * factor[#]);"),
    ]
    firsts = ", ".join(str(-(lane % 3 == 0 and lane < _CHUNK - 1)) for lane in lanes)
    groups = f"int64_t row = 0; row < rows; row += {_TOGETHER}, staged += {_TOGETHER * _CHUNK}"
    return function(
        "void pair_rows(int64_t rows, int64_t depth, const float *a, int64_t a_row,\n"
        "        const float *balance, float *staged, int64_t step)",
        [
            f"const vi firsts = {{{firsts}}};",
            "const float share = 1.0f / (float)depth;",
            *loop(groups, body),
        ],
    )
