"""The integer tiles of Cortex-M cores in assembly: Thumb-1, the DSP extension and Helium.

These loops need every register, and C compilers spill in them. Each replaces the C body of a
function from `compiler/kernels/integer`, where its parameters are described.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from onnxcc.targets.integer_units import DepthwiseTile, IntegerUnit, ProductTile, Rounding
from onnxcc.targets.intrinsics import Intrinsic

_GNU = "defined(__GNUC__) && defined(__thumb__)"
HAS_DSP = f"{_GNU} && defined(__ARM_FEATURE_SIMD32)"
_HAS_HELIUM = f"{_GNU} && defined(__ARM_FEATURE_MVE)"

_PRAGMA = "#pragma GCC diagnostic"
_LONGEST_STRING = 4095  # in C99, to which Clang holds assembly too

_PRODUCT = ("rows", "weights", "sums", "steps", "panels")
_DEPTHWISE = ("window", "weights", "sums", "blocks", "tap_step")


def _statement(
    lines: Iterable[str],
    changed: Iterable[str],
    read: Iterable[str],
    clobbered: Iterable[str],
    spare: Sequence[str] = (),
) -> str:
    """The lines call C variables `%[name]`, and likewise the `spare` registers that they need."""
    declared = "".join(f"int32_t {name};\n" for name in spare)
    code = "\n".join(f'"{line}\\n"' for line in lines)
    results = [f'[{n}] "+&r"({n})' for n in changed] + [f'[{n}] "=&r"({n})' for n in spare]
    inputs = ", ".join(f'[{name}] "r"({name})' for name in read)
    clobbers = ", ".join(f'"{name}"' for name in (*clobbered, "cc", "memory"))
    return (
        f"{declared}__asm__ volatile(\n{code}\n: {', '.join(results)}\n: {inputs}\n: {clobbers});"
    )


def _vectors(count: int) -> list[str]:
    """The first vector registers, under the names that every compiler knows."""
    return [f"d{k}" for k in range(2 * count)]


def _with_all_registers(
    condition: str, parameters: Sequence[str], lines: Iterable[str], vectors: int = 0
) -> Intrinsic:
    """The parameters arrive in r0 to r4. The code saves r7, which may be the frame pointer."""
    names = [f"r{k}" for k in range(len(parameters))]
    bound = (
        f'register uintptr_t {name} __asm__("{name}") = (uintptr_t){parameter};\n'
        for name, parameter in zip(names, parameters)
    )
    code = (".syntax unified", "push {r7}", *lines, "pop {r7}")
    others = ("r5", "r6", "r8", "r9", "r10", "r11", "r12", "lr", *_vectors(vectors))
    text = "".join(bound) + _statement(code, names, (), others)
    if len(text) > _LONGEST_STRING:
        text = f'{_PRAGMA} push\n{_PRAGMA} ignored "-Woverlength-strings"\n{text}\n{_PRAGMA} pop'
    return Intrinsic(condition, text)


# Thumb-1 multiplies in r0 to r7 alone, but it can add to the higher registers.


def _thumb1_pairs(tile: ProductTile, height: int, _: bool) -> Intrinsic:
    """For each pair of rows, one register adds up whole products and another their top halves."""
    totals = [("r8", "r9"), ("r10", "r11")][: height // 2]

    def lines() -> Iterator[str]:
        yield from ("push {r0, r2, r4}", f"movs r6, #{tile.depth}", "muls r3, r6, r3", "mov lr, r3")
        yield from ("movs r6, #128", "lsls r6, r6, #8", "mov r12, r6")
        yield from ("1: movs r6, #0", *(f"mov {each}, r6" for pair in totals for each in pair))
        # r3 counts up to zero, from the start of the column to its end in r1.
        yield from ("ldr r0, [sp]", "add r1, lr", "adds r2, r1, #1", "mov r3, lr", "negs r3, r3")
        yield "2:"
        for _ in range(tile.depth // 2):
            yield from ("ldrsb r4, [r1, r3]", "ldrsb r5, [r2, r3]")
            for whole, top in totals:
                yield from ("ldm r0!, {r6, r7}", "muls r6, r4, r6", "muls r7, r5, r7")
                yield from ("adds r6, r6, r7", f"add {whole}, r6")
                yield from ("add r6, r12", "asrs r6, r6, #16", f"add {top}, r6")
            if height < tile.rows:
                yield f"adds r0, #{4 * (tile.rows - height)}"
            yield "adds r3, #2"
        yield from ("bne 2b", "ldr r2, [sp, #4]", "adds r3, r2, #4", "str r3, [sp, #4]")
        for k, (whole, top) in enumerate(totals):
            yield from (f"mov r6, {top}", "lsls r5, r6, #16", f"mov r7, {whole}", "subs r7, r7, r5")
            down = f"adds r2, #{4 * tile.pitch}"
            yield from (*[down] * k, "str r7, [r2]", down, "str r6, [r2]")
        yield from ("ldr r4, [sp, #8]", "subs r4, #1", "str r4, [sp, #8]", "bne 1b", "add sp, #12")

    return _with_all_registers(_GNU, _PRODUCT, lines())


def _thumb1_row(tile: ProductTile, _: int, unsigned: bool) -> Intrinsic:
    """Signed bytes load only with an index register, so each column has a base of its own."""
    totals, bases = ("r8", "r9", "r10", "r11"), ("r1", "r2", "r4", "r5")
    step = tile.depth * tile.columns

    def lines() -> Iterator[str]:
        yield from (f"movs r6, #{step}", "muls r3, r6, r3", "mov lr, r3", "add r0, lr")
        yield from ("mov r12, r0", "push {r2, r4}")
        yield from ("1: movs r6, #0", *(f"mov {total}, r6" for total in totals))
        yield from ("mov r0, r12", "add r1, lr", "mov r3, lr", "negs r3, r3")
        yield from (f"adds {b}, {a}, #{tile.depth}" for a, b in pairwise(bases))
        yield "2:"
        for k in range(tile.depth):
            yield from (
                ("ldrb r6, [r0, r3]", "subs r6, #128") if unsigned else ["ldrsb r6, [r0, r3]"]
            )
            for total, base in zip(totals, bases):
                yield from (f"ldrsb r7, [{base}, r3]", "muls r7, r6, r7", f"add {total}, r7")
            if k < tile.depth - 1:
                yield "adds r3, #1"
        # The index skips the other columns' weights, which the row's base makes up for.
        yield from (f"subs r0, #{step - tile.depth}", f"adds r3, #{step - tile.depth + 1}")
        yield from ("bne 2b", *(f"mov r{4 + k}, {total}" for k, total in enumerate(totals)))
        yield from ("pop {r2, r3}", "stm r2!, {r4-r7}", "subs r3, #1", "push {r2, r3}")
        yield from ("bne 1b", "add sp, #8")

    return _with_all_registers(_GNU, _PRODUCT, lines())


def _thumb1_depthwise(taps: int) -> Intrinsic:
    """Two channels, from the bases r0 and r3 at the index r5, with their sums in r8 and r9."""

    def lines() -> Iterator[str]:
        yield from ("mov r12, r4", "lsls r3, r3, #1", "adds r3, r3, r0", "mov lr, r3")
        yield from ("1: adds r3, r0, #1", "movs r5, #0")
        for tap in range(taps):
            yield from (
                *["add r5, r12"] * (tap > 0),
                "ldm r1!, {r7}",
                "sxth r6, r7",
                "asrs r7, r7, #16",
            )
            for base, weight, total in (("r0", "r6", "r8"), ("r3", "r7", "r9")):
                yield from (f"ldrsb r4, [{base}, r5]", f"muls r4, {weight}, r4")
                yield f"{'add' if tap else 'mov'} {total}, r4"
        yield from ("mov r6, r8", "mov r7, r9", "stm r2!, {r6, r7}", "adds r0, #2", "cmp r0, lr")
        yield from ("beq 2f", "b 1b", "2:")  # a conditional branch would not reach that far

    return _with_all_registers(_GNU, _DEPTHWISE, lines())


THUMB1 = IntegerUnit(
    (
        ProductTile("pairs", (4, 2), 1, 4, 2.45, pitch=16, assembly=_thumb1_pairs),
        ProductTile("bytes", (1,), 4, 4, 3.65, assembly=_thumb1_row),
    ),
    (DepthwiseTile(2, 2, 5.5, _thumb1_depthwise),),
)


# The DSP extension multiplies both halves of two words and adds the products, with SMLAD.


def _dsp_product(tile: ProductTile, height: int, unsigned: bool) -> Intrinsic:
    """The sums are in r4 to r11, weights in r2 and r3, and activations in r12 and lr."""
    width = tile.columns
    totals = [[f"r{4 + row * width + k}" for k in range(width)] for row in range(height)]
    step_bytes = tile.depth * (1 if tile.rows == 1 else 2 * tile.rows)

    def multiply(total: str, x: str, weights: str, first: bool) -> str:
        return (
            f"smuad {total}, {x}, {weights}" if first else f"smlad {total}, {x}, {weights}, {total}"
        )

    def two_columns() -> tuple[str, ...]:
        return "ldr r2, [r1], #4", "sxtb16 r3, r2, ror #8", "sxtb16 r2, r2"

    def staged(first: bool) -> Iterator[str]:
        """Two terms of each sum."""
        yield from two_columns()
        for row in range(0, height, 2):
            onward = 8 if row + 2 < height else 4 * (tile.rows - row)
            yield f"{'ldrd r12, lr' if height > 1 else 'ldr r12'}, [r0], #{onward}"
            for x, (left, right) in zip(("r12", "lr"), totals[row:]):
                yield from (multiply(left, x, "r2", first), multiply(right, x, "r3", first))

    def of_row(x: str, first: bool) -> Iterator[str]:
        for column in range(0, width, 4 if tile.overlaid else 2):
            if not tile.overlaid:
                yield from two_columns()
                for total, weights in zip(totals[0][column:], ("r2", "r3")):
                    yield multiply(total, x, weights, first)
                continue
            yield "ldrd r2, r3, [r1], #8"
            for k, weights in ((column, "r2"), (column + 2, "r3")):
                yield multiply(totals[0][k + 1], x, weights, first)
                yield f"sxtb16 {weights}, {weights}"
                yield multiply(totals[0][k], x, weights, first)

    def in_place(first: bool) -> Iterator[str]:
        """Four terms of each sum."""
        yield from ("ldr r12, [r0], #4", *["eor r12, r12, #0x80808080"] * unsigned)
        yield from ("sxtb16 lr, r12, ror #8", "sxtb16 r12, r12")
        yield from (*of_row("r12", first), *of_row("lr", False))

    def lines() -> Iterator[str]:
        part, parts = (in_place, tile.depth // 4) if tile.rows == 1 else (staged, tile.depth // 2)
        # The stack holds the rows' start, the place of the sums, the rows' end, and the panels.
        yield from (f"movs r5, #{step_bytes}", "mla r3, r3, r5, r0", "push {r0, r2, r3, r4}")
        yield from ("1:", *part(True), "b 3f", "2:", *part(False), "3:")
        yield from (line for _ in range(parts - 1) for line in part(False))
        yield from ("ldr r2, [sp, #8]", "cmp r0, r2", "bne 2b", "ldrd r0, r2, [sp]")
        for row, sums in reversed(list(enumerate(totals))):
            for left, right in zip(sums[::2], sums[1::2]) if tile.overlaid else ():
                yield from (f"sub {right}, {right}, {left}", f"asr {right}, {right}, #8")
            if row:
                yield f"strd {', '.join(sums)}, [r2, #{4 * tile.pitch * row}]"
        yield from (f"stm r2!, {{{', '.join(totals[0])}}}", "str r2, [sp, #4]")
        yield from ("ldr r3, [sp, #12]", "subs r3, #1", "str r3, [sp, #12]", "bne 1b")
        yield "add sp, #16"

    return _with_all_registers(HAS_DSP, _PRODUCT, lines())


def _dsp_depthwise(taps: int) -> Intrinsic:
    """Four channels, whose sums are in r8 to r11. r7 moves on after every third tap."""

    def lines() -> Iterator[str]:
        yield "1:"
        for tap in range(taps):
            base = "r0" if tap < 3 else "r7"
            if tap and tap % 3 == 0:
                yield from (f"add r7, {'r0' if tap == 3 else 'r7'}, r4, lsl #1", "add r7, r4")
            yield f"ldr r5, [{base}{('', ', r4', ', r4, lsl #1')[tap % 3]}]"
            yield from ("ldrd r12, lr, [r1], #8", "sxtb16 r6, r5, ror #8", "sxtb16 r5, r5")
            for lane, (x, weights) in enumerate(
                (x, w) for w in ("r12", "lr") for x in ("r5", "r6")
            ):
                total, halves = f"r{8 + lane}", "bt"[lane // 2] + "bt"[lane % 2]
                operands = f"{halves} {total}, {x}, {weights}"
                yield f"smla{operands}, {total}" if tap else f"smul{operands}"
        yield from ("stm r2!, {r8-r11}", "adds r0, #4", "subs r3, #1", "bne 1b")

    return _with_all_registers(HAS_DSP, _DEPTHWISE, lines())


def _dsp_requantize(rule: Rounding) -> Intrinsic | None:
    """Four channels at a time, and then the rest."""
    if not rule.saturates or rule.ties is not None:
        return None

    def one(value: str) -> Iterator[str]:
        yield from ("ldrd %[m], %[b], [%[pairs]], #8", f"mul {value}, {value}, %[factor]")
        yield from (f"smmla {value}, {value}, %[m], %[b]", f"asr {value}, {value}, %[shift]")
        yield f"{'u' if rule.unsigned else 's'}sat {value}, #8, {value}"
        yield f"strb {value}, [%[target]], #1"

    two = ("ldrd %[x], %[y], [%[sums]], #8", *one("%[x]"), *one("%[y]"))
    lines = (
        *("subs %[count], #4", "blt 2f", "1:", *two, *two, "subs %[count], #4", "bge 1b"),
        *("2: adds %[count], #4", "beq 4f"),
        *("3: ldr %[x], [%[sums]], #4", *one("%[x]"), "subs %[count], #1", "bne 3b", "4:"),
    )
    changed, spare = ("target", "sums", "pairs", "count"), ("x", "y", "m", "b")
    code = _statement(lines, changed, ("factor", "shift"), (), spare)
    return Intrinsic(HAS_DSP, f"(void)low;\n(void)high;\n{code}")


DSP = IntegerUnit(
    (
        ProductTile("halfwords", (4, 2, 1), 2, 8, 0.86, pitch=16, assembly=_dsp_product),
        ProductTile("halfwords", (1,), 8, 8, 1.02, overlaid=True, assembly=_dsp_product),
        ProductTile("halfwords", (1,), 8, 4, 1.44, assembly=_dsp_product),
    ),
    (DepthwiseTile(4, 2, 2.2, _dsp_depthwise),),
    requantize=_dsp_requantize,
)


# Helium adds the 16 products of two vectors of bytes to an even register, with VMLADAVA.


def _helium_product(tile: ProductTile, height: int, unsigned: bool) -> Intrinsic:
    width = tile.columns
    totals = [[f"r{2 * (row * width + k)}" for k in range(width)] for row in range(height)]

    def step(first: bool) -> Iterator[str]:
        """Loads and multiplications alternate, so that the core can overlap them."""
        for column in range(width):
            yield "vldrb.8 q3, [r1], #16"
            for row in range(height):
                if column == 0:
                    onward = 16 if row + 1 < height else 16 * (tile.rows - row)
                    yield f"vldrb.8 q{row}, [r7], #{onward}"
                    yield from [f"veor q{row}, q{row}, q4"] * unsigned
                yield f"vmladav{'' if first else 'a'}.s8 {totals[row][column]}, q{row}, q3"

    def lines() -> Iterator[str]:
        yield from ("mov r11, r0", "mov r5, r2", "mov r9, r4", "subs r3, #1")
        yield from ["vmov.i8 q4, #128"] * unsigned
        yield from ("1: mov r7, r11", *step(True), "wls lr, r3, 3f")
        yield from ("2:", *step(False), "le lr, 2b", "3:")
        places = ((row, k) for row in range(height) for k in range(0, width, 2))
        for row, k in reversed(list(places)):
            place = f"[r5, #{4 * (tile.pitch * row + k)}]" if row or k else f"[r5], #{4 * width}"
            yield f"strd {totals[row][k]}, {totals[row][k + 1]}, {place}"
        yield from ("subs r9, r9, #1", "bne 1b")

    return _with_all_registers(_HAS_HELIUM, _PRODUCT, lines(), vectors=4 + unsigned)


def _helium_depthwise(taps: int) -> Intrinsic:
    """Channel 4 * k + j is lane k of qj. Two taps' products are added while they have 16 bits."""

    def load(vector: str, tap: int) -> Iterator[str]:
        yield f"vldrb.8 {vector}, [r7]" if tap else f"vldrb.8 {vector}, [r0]"
        if tap + 1 < taps:
            yield f"add r7, {'r7' if tap else 'r0'}, r4"

    def lines() -> Iterator[str]:
        yield from ("dls lr, r3", "1:")
        for tap in range(0, taps, 2):
            yield from (*load("q4", tap), "vldrb.8 q5, [r1], #16")
            yield from ("vmullb.s8 q6, q4, q5", "vmullt.s8 q4, q4, q5")
            if tap + 1 < taps:
                yield from (*load("q5", tap + 1), "vldrb.8 q7, [r1]")
                yield from ("vmullb.s8 q7, q5, q7", "vadd.i16 q6, q6, q7", "vldrb.8 q7, [r1], #16")
                yield from ("vmullt.s8 q7, q5, q7", "vadd.i16 q4, q4, q7")
            for k, (half, products) in enumerate((h, p) for h in "bt" for p in ("q6", "q4")):
                yield f"vmovl{half}.s16 {'q5' if tap else f'q{k}'}, {products}"
                yield from [f"vadd.i32 q{k}, q{k}, q5"] * (tap > 0)
        yield from (f"vst4{k}.32 {{q0, q1, q2, q3}}, [r2]{'!' * (k == 3)}" for k in range(4))
        yield from ("adds r0, #16", "le lr, 1b")

    return _with_all_registers(_HAS_HELIUM, _DEPTHWISE, lines(), vectors=8)


def _helium_copy(step: int, flip: bool) -> Intrinsic:
    lines = (
        *["vmov.i8 q1, #128"] * flip,
        "dlstp.8 lr, %[count]",
        "1: vldrb.8 q0, [%[source]], #16",
        *["veor q0, q0, q1"] * flip,
        f"vstrb.8 q0, [%[target]], #{step}",
        "letp lr, 1b",
    )
    clobbered = ("lr", *_vectors(2))
    return Intrinsic(_HAS_HELIUM, _statement(lines, ("target", "source"), ["count"], clobbered))


def _helium_bytes(before: Sequence[str], each: Sequence[str], *names: str) -> tuple[Intrinsic]:
    """Stores `count` bytes at `to`, from q0."""
    store = ("vstrb.8 q0, [%[to]], #16", "letp lr, 1b", "2:")
    lines = (*before, "wlstp.8 lr, %[count], 2f", "1:", *each, *store)
    code = _statement(lines, ("to", *names), ["count"], ("lr", *_vectors(1)))
    return (Intrinsic(_HAS_HELIUM, code),)


# The C library's own take a word at a time.
HELIUM_HELPERS = {
    "fill_bytes": _helium_bytes(["vdup.8 q0, %[byte]"], [], "byte"),
    "move_down": _helium_bytes([], ["vldrb.8 q0, [%[from]], #16"], "from"),
}


def _helium_requantize(rule: Rounding) -> Intrinsic:
    """VSTRB narrows only through a low register, and unoptimised GCC finds no high ones itself."""
    parity = ("vmov q1, q0", "vshl.s32 q1, %[left]", *["vmvn q1, q1"] * (rule.ties or 0))
    to_even = (*parity, "vshl.i32 q1, q1, #31", "vshr.s32 q1, q1, #31", "vadd.i32 q0, q0, q1")
    lines = (
        "vdup.32 q3, %[least]",
        "vdup.32 q4, %[most]",
        "dlstp.32 lr, %[count]",
        "1: vldrw.32 q0, [%[sums]], #16",
        "vmul.i32 q0, q0, %[factor]",
        "vld20.32 {q1, q2}, [%[pairs]]",
        "vld21.32 {q1, q2}, [%[pairs]]!",
        "vmulh.s32 q0, q0, q1",
        "vadd.i32 q0, q0, q2",
        *(() if rule.ties is None else to_even),
        "vshl.s32 q0, %[left]",
        "vmax.s32 q0, q0, q3",
        "vmin.s32 q0, q0, q4",
        "vstrb.32 q0, [%[place]], #4",
        "letp lr, 1b",
    )
    bound = {"place": "r0", "least": "r8", "most": "r10", "left": "r12"}
    values = ("(intptr_t)target", "low", "high", "-shift")
    declared = "".join(
        f'register intptr_t {name} __asm__("{register}") = {value};\n'
        for (name, register), value in zip(bound.items(), values)
    )
    read, clobbered = ("count", "factor", "left", "least", "most"), ("lr", *_vectors(5))
    code = _statement(lines, ("place", "sums", "pairs"), read, clobbered)
    return Intrinsic(_HAS_HELIUM, declared + code)


HELIUM = IntegerUnit(
    (
        ProductTile("bytes", (3, 2), 2, 16, 0.125, pitch=64, assembly=_helium_product),
        ProductTile("bytes", (1,), 6, 16, 0.146, pitch=48, assembly=_helium_product),
    ),
    (DepthwiseTile(16, 1, 0.7, _helium_depthwise), *DSP.depthwise),
    _helium_copy,
    _helium_requantize,
)
