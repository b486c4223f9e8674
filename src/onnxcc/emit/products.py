"""The C functions by which micro-kernels multiply and add, each with a portable form.

The quick forms are assembly, whose spelling is the same in every version of GCC and Clang.
"""

from __future__ import annotations

from onnxcc.emit.ctext import either
from onnxcc.target import Target


def _x86(instruction: str, register: str = "v") -> str:
    operands = f'"+{register}"(sums) : "{register}"(x), "{register}"(w)'
    return f'__asm__("{instruction} %2, %1, %0" : {operands});\nreturn sums;'


def _portable(bits: int, signed: bool) -> str:
    """Each narrow value is shifted to the top of its word, and back down with its sign."""

    def part(word: str, k: int, signed: bool) -> str:
        top = f"((vu){word} << {32 - bits - k})"
        return f"(vi)({'(vi)' * signed}{top} >> {32 - bits})"

    terms = (f"(vu)({part('x', k, signed)} * {part('w', k, True)})" for k in range(0, 32, bits))
    return f"return (vi)((vu)sums\n+ {'@+ '.join(terms)});".replace("@", "\n")


def _dots(target: Target) -> dict[str, str]:
    unsigned, signed, shorts = _portable(8, False), _portable(8, True), _portable(16, True)
    if target.machine == "aarch64":
        widening = """vi low, high;
            __asm__("smull %0.8h, %2.8b, %3.8b; smull2 %1.8h, %2.16b, %3.16b;"
            "saddlp %0.4s, %0.8h; saddlp %1.4s, %1.8h; addp %0.4s, %0.4s, %1.4s"
            : "=&w"(low), "=&w"(high) : "w"(x), "w"(w));
            return (vi)((vu)sums + (vu)low);"""
        dot = '__asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));\nreturn sums;'
        signed = either("__ARM_FEATURE_DOTPROD", dot, either("__aarch64__", widening, signed))
    elif target.machine == "x86_64":
        macro, instruction, register = {
            16: ("__AVX512BW__", "vpmaddwd %2, %1, %0", "v"),
            8: ("__AVX2__", "vpmaddwd %2, %1, %0", "x"),
        }.get(target.lanes, ("", "", ""))
        pairs = f'__asm__("{instruction}" : "={register}"(x) : "{register}"(x), "{register}"(w));'
        if not macro:
            macro, pairs = "__SSE2__", "x = __builtin_ia32_pmaddwd128((vshorts)x, (vshorts)w);"
            pairs = f"typedef int16_t vshorts __attribute__((vector_size(16)));\n{pairs}"
        shorts = either(macro, f"{pairs}\nreturn (vi)((vu)sums + (vu)x);", shorts)
        if target.lanes == 16:
            unsigned = either("__AVX512VNNI__", _x86("vpdpbusd"), unsigned)
        elif target.lanes == 8:
            unsigned = either("__AVXVNNI__", _x86("%{vex%} vpdpbusd", "x"), unsigned)
    forms = {"uint8": unsigned, "int8": signed, "int16": shorts}
    return {f"vi vdot_{name}(vi sums, vi x, vi w)": body for name, body in forms.items()}


def _narrow(target: Target) -> dict[str, str]:
    """A lookup takes the low byte of each lane, and leaves the other bytes undefined."""
    lookup = "return (vi){" + ", ".join(f"table[x[{k}] & 255]" for k in range(target.lanes)) + "};"
    halve = """const vu bits = (vu)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
        const vu kept = (vu)vpick(x != x, (vi)bits | 0x400000, (vi)rounded);
        return __builtin_convertvector(kept >> 16, vuint16);"""
    if target.lanes == 16:
        permute = """const vi first = viload(table), second = viload(table + 64);
            const vi third = viload(table + 128), fourth = viload(table + 192);
            vi low = x, high = x;
            __asm__("vpermi2b %2, %1, %0" : "+v"(low) : "v"(first), "v"(second));
            __asm__("vpermi2b %2, %1, %0" : "+v"(high) : "v"(third), "v"(fourth));
            return vpick((x & 128) == 0, low, high);"""
        convert = 'vuint16 y; __asm__("vcvtneps2bf16 %1, %0" : "=v"(y) : "v"(x)); return y;'
        lookup = either("__AVX512VBMI__", permute, lookup)
        halve = either("__AVX512BF16__", convert, halve)
    return {"vi vlookup(const char *table, vi x)": lookup, "vuint16 vbfloat16(vf x)": halve}


def _sixteen_lanes() -> dict[str, str]:
    def fold(a: str, b: str, step: int) -> str:
        """Adds lanes that are `step` apart, of `a` in half of the result and of `b` in the rest."""
        own = [lane + 16 * bool(lane & step) for lane in range(16)]
        picks = (", ".join(str(lane ^ flip) for lane in own) for flip in (0, step))
        return " + ".join(f"SHUFFLE({a}, {b}, {listed})" for listed in picks)

    halves = """
        sums += (vf)((vu)x << 16) * (vf)((vu)w << 16);
        return sums + (vf)(x & -65536) * (vf)(w & -65536);"""
    paired = """vf first, second;
        __asm__ volatile("vaddps %3, %4, %1; vaddps %5, %6, %2; vfmadd231ps %2, %1, %0"
        : "+v"(sums), "=&v"(first), "=&v"(second) : "v"(a), "v"(b), "v"(c), "v"(d));
        return sums;"""
    single = _x86("vfmadd231ps").replace("__asm__", "__asm__ volatile")
    return {
        "vf vdot_bfloat16(vf sums, vi x, vi w)": either(
            "__AVX512BF16__", _x86("vdpbf16ps"), halves.strip()
        ),
        # Paired tiles use every register. Left to order these three, compilers spill some.
        "vf vheld(vf x)": either("__AVX512F__", '__asm__ volatile("" : "+v"(x));', "")
        + "\nreturn x;",
        "vf vpaired(vf sums, vf a, vf b, vf c, vf d)": either(
            "__AVX512F__", paired, "return sums + (a + b) * (c + d);"
        ),
        "vf vsingle(vf sums, vf x, vf w)": either("__AVX512F__", single, "return sums + x * w;"),
        # Lane k has the sum of all the lanes of argument k % 4.
        "vf vsums4(vf a, vf b, vf c, vf d)": f"""
            a = {fold("a", "b", 1)};
            c = {fold("c", "d", 1)};
            a = {fold("a", "c", 2)};
            a = {fold("a", "a", 4)};
            return {fold("a", "a", 8)};""",
    }


def products(target: Target) -> dict[str, str]:
    """Bodies by signature."""
    vectors = _narrow(target) if target.lanes > 1 else {}
    return _dots(target) | vectors | (_sixteen_lanes() if target.lanes == 16 else {})
