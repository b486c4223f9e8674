"""The C functions that take one Winograd tile from the map, and give one back.

Each takes a tile's place in the map as `corner` and its steps. What lies outside its rows
`top..bottom` and its columns `left..right` is padding.
"""

from __future__ import annotations

from onnxcc.emit.ctext import block, function, loop
from onnxcc.kernels.transforms import Algorithm, linear_map

_TILE = (
    "const float *map, int64_t corner, int64_t y_step, int64_t x_step,\n"
    "        int64_t top, int64_t bottom, int64_t left, int64_t right, int64_t channels"
)


def input_source(name: str, down: Algorithm, across: Algorithm, lanes: int, masked: bool) -> str:
    """Products are stored `step` apart, with those of a point together.

    If `masked`, the lanes beyond the last channel are zeroed.
    """
    rows, columns = range(down.inputs), range(across.inputs)
    inside = [f"x{i} = vload(map + at + {i} * y_step);" for i in rows]
    border = [
        f"x{i} = top <= {i} && {i} < bottom ? vload(map + (at + {i} * y_step)) : vsplat(0);"
        for i in rows
    ]
    kept = "(vf)((vi)y{} & (viota() < (int32_t)(channels - c)))" if masked else "y{}"
    downwards = [
        "const int64_t at = corner + j * x_step + c;",
        f"vf {', '.join(f'x{i}' for i in rows)};",
        *block("if (whole)", inside),
        *block("else", border),
        *linear_map(down.forth, [f"x{i}" for i in rows], "y"),
        *(f"half[{p}][j] = {kept.format(y)};" for p, y in enumerate(down.by_point)),
    ]
    sideways = [
        f"const int64_t twin = p < {2 * down.doubled}, gap = step << twin;",
        f"float *to = result + c + ((p & ~twin) * {across.products} + (p & twin)) * step;",
        *linear_map(across.forth, [f"half[p][{j}]" for j in columns], "y"),
        *(f"vstore(to + {q} * gap, y{y});" for q, y in enumerate(across.by_point)),
    ]
    channels = [
        *loop("int64_t j = left; j < right; j++", downwards),
        *loop(f"int64_t p = 0; p < {down.products}; p++", sideways),
    ]
    body = [
        f"vf half[{down.products}][{across.inputs}];",
        f"const int whole = top == 0 && bottom == {down.inputs};",
        f"if (left > 0 || right < {across.inputs}) memset(half, 0, sizeof half);",
        *loop(f"int64_t c = 0; c < channels; c += {lanes}", channels),
    ]
    return function(f"void {name}({_TILE},\n        float *result, int64_t step)", body)


def output_source(name: str, down: Algorithm, across: Algorithm, lanes: int) -> str:
    """It returns whether all the outputs are finite."""
    loads = [f"vload(from + {q} * step)" for q in range(across.points)]
    sideways = [
        *linear_map(across.back, loads, "y"),
        *(f"half[{j}][p] = y{j};" for j in range(across.outputs)),
    ]
    outputs = range(down.outputs)
    downwards = [
        *linear_map(down.back, [f"half[j][{p}]" for p in range(down.points)], "y"),
        *(f"vstore(tile + ({i * across.outputs} + j) * width + c, y{i} + shift);" for i in outputs),
        f"total += {' + '.join(f'y{i}' for i in sorted({0, down.outputs - 1}))};",
    ]
    channels = [
        "const vf shift = bias ? vload(bias + c) : vsplat(0);",
        "const float *from = sums + c;",
        *loop(f"int p = 0; p < {down.points}; p++, from += {across.points} * step", sideways),
        *loop(f"int j = 0; j < {across.outputs}; j++", downwards),
    ]
    body = [
        f"vf half[{across.outputs}][{down.points}];",
        "vf total = vsplat(0); /* every sum has a part in the first or the last row */",
        *loop(f"int64_t c = 0; c < width; c += {lanes}", channels),
        "return !vany(total - total != 0);",
    ]
    parameters = "const float *sums, int64_t step, int64_t width, const float *bias, float *tile"
    return function(f"int {name}(\n        {parameters})", body)


def plain_source(name: str, down: Algorithm, across: Algorithm, lanes: int, vectors: int) -> str:
    """The tile's first `rows` and `columns` by the definition, from [taps, channels, `filters`]."""
    each, width = range(vectors), vectors * lanes
    taps = [
        f"const int64_t y = i * {down.stride} + tap / {across.taps};",
        f"const int64_t x = j * {across.stride} + tap % {across.taps};",
        "if (y < top || y >= bottom || x < left || x >= right) continue;",
        "const float *pixel = map + (corner + y * y_step + x * x_step);",
        "const float *w = weights + tap * channels * filters;",
        *loop(
            "int64_t k = 0; k < channels; k++, w += filters",
            [f"s{v} += vload(w + {v * lanes}) * pixel[k];" for v in each],
        ),
    ]
    pixel = [
        *(f"vf s{v} = bias ? vload(bias + {v * lanes}) : vsplat(0);" for v in each),
        *loop(f"int64_t tap = 0; tap < {down.taps * across.taps}; tap++", taps),
        *(
            f"vstore(tile + (i * {across.outputs} + j) * {width} + {v * lanes}, s{v});"
            for v in each
        ),
    ]
    body = loop("int64_t i = 0; i < rows; i++", loop("int64_t j = 0; j < columns; j++", pixel))
    rest = "const float *weights, int64_t filters, const float *bias, float *tile"
    return function(f"void {name}({_TILE},\n        int64_t rows, int64_t columns, {rest})", body)
