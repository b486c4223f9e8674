"""The portable helpers for the elementary functions of vectors."""

from collections.abc import Sequence

# Minimax fits, lowest power first.
_EXP2 = (1.0, 0.693146978, 0.240222420, 0.0555073375, 0.00967151667, 0.00132647387)  # 9e-8
_EXP2_M1 = (0.693147188, 0.240226511, 0.0555035710, 0.00961803076, 0.00133908708, 0.000154697371)
_LOG = (2.0, 0.666668164, 0.399747548, 0.299265678)  # log((1+s)/(1-s))/s, in s*s
_SINE = (1.0, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880)  # over x, in x*x; these two are Taylor's
_COSINE = (1.0, -1 / 2, 1 / 24, -1 / 720, 1 / 40320)
_ERF_ABOVE = (1.12837915, 0.187901171, 0.0524801279, 0.00367406934, 0.000285676148, 2.10823011e-06)
_ERF_BELOW = (1.0, 0.499855951, 0.113130361, 0.0147851717, 0.00114553131, 3.87314735e-05)
# Shorter fits for `coarse`, with errors under float16's rounding: 1e-4 and 1.6e-4.
_COARSE_EXP2 = (1.0, 0.69328297, 0.242211375, 0.055008959)
_COARSE_ERF = (  # over x, in x*x; it passes 1 at 2.75 and goes on rising
    *(1.12745756, -0.370990616, 0.104423339, -0.0205569023),
    *(0.00261375567, -0.000189718017, 5.90373425e-06),
)
# The normal distribution's tail beyond x is the fourth power of these: up to 5.5 with an error of
# 2e-7, and up to 4.25 with one of 4e-5.
_TAIL = (
    *(0.840896487, -0.167736098, -0.0501844436, 0.00461848406, 0.00383046153),
    *(-5.5698838e-05, -0.000300924119, 5.73685138e-05, -3.3334461e-06),
)
_COARSE_TAIL = (
    0.840881288,
    -0.167337507,
    -0.0516882613,
    0.00626577344,
    0.00357711152,
    -0.000578197243,
)
# Adding this rounds to an integer n, and leaves n + 127 in the low bits: a float's exponent field.
_SHIFTER = "12583039.0f"
_LOG2_E = "1.44269504f"


def _horner(x: str, coefficients: Sequence[float]) -> str:
    """`ADDEND` is a constant that a multiply-add may overwrite, made afresh for each `x`."""
    text = f"{coefficients[-1]}f"
    for depth, coefficient in enumerate(reversed(coefficients[:-1])):
        text = f"{f'({text})' if depth else text} * {x} + ADDEND({coefficient}f, {x})"
    return text


def mathematics(lanes: int, coarse: bool) -> dict[str, str]:
    """Bodies by signature. With `coarse`, activations are only as exact as 16-bit products."""
    exp2 = _horner("f", _COARSE_EXP2 if coarse else _EXP2)
    erf = f"""x = $vclamp(x, -5, 5);
        vf t = x * x;
        vf above = {_horner("t", _ERF_ABOVE)};
        vf below = {_horner("t", _ERF_BELOW)};
        return $vclamp($vratio(x * above, below), -1, 1);"""
    if coarse:
        erf = f"""vf t = x * x;
            return $vclamp(({_horner("t", _COARSE_ERF)}) * x, -1, 1);"""
    split = f"""
        vf shifted = t + {_SHIFTER}, f = t - (shifted - {_SHIFTER});
        vf scale = (vf)((vu)shifted << 23);"""
    gate = f"""vf t = $vclamp(x * -{_LOG2_E}, -126, 128);{split}
        return ${"vrough_ratio" if coarse else "vratio"}(a, ({exp2}) * scale + ADDEND(1.0f, f));"""
    decay = f"""vf t = $vabove($vsplat(-127), x * {_LOG2_E});{split}
        return ({exp2}) * scale;"""

    bounded = f"$vclamp(x * {_LOG2_E}, -30, 3)"

    def by_library(unusual: str, call: str) -> str:
        each = f"for (int l = 0; l < {lanes}; l++) x[l] = {call};"
        return f"if ($vany({unusual})) {{\n{each}\nreturn x;\n}}\n"

    return {
        # The scale comes in two factors, so that results near both ends of the range are right.
        "vf vexp(vf x)": f"""
            x = $vclamp(x, -104, 89);
            vf shifted = x * {_LOG2_E} + 12582912.0f, n = shifted - 12582912.0f;
            vf f = (x - n * 0.693359375f + n * 2.12194440e-4f) * {_LOG2_E};
            vi whole = (vi)((vu)shifted - 0x4b400000u), half = whole >> 1;
            vf p = ({_horner("f", _EXP2_M1)}) * f + 1;
            return p * (vf)((vu)(half + 127) << 23) * (vf)((vu)(whole - half + 127) << 23);""",
        # What would be denormal, and so slow on some processors, is zero.
        "vf vdecay(vf x)": decay,
        "vf vgate(vf a, vf x)": gate,
        "vf vless_one(vf t)": f"""{split}
            return ({_horner("f", _EXP2_M1)}) * f * scale + (scale - 1);""",
        "vf vexpm1(vf x)": f"""
            if ($vany(x > 2)) return $vselect(x > 2, $vexp(x) - 1, $vless_one({bounded}));
            return $vless_one({bounded});""",
        "vf vtanh(vf x)": f"""
            vf less_one = $vless_one($vclamp(x * (2 * {_LOG2_E}), -30, 30));
            return less_one / (less_one + 2);""",
        # The sine of x + k pi / 2. Pi is in three parts, whose products with a count are exact.
        "vf vwave(vf x, int k)": f"""
            vf shifted = x * 0.636619772f + 12582912.0f, n = shifted - 12582912.0f;
            vf r = x - n * 1.5703125f - n * 4.83751297e-4f - n * 7.54978995e-8f, t = r * r;
            vi quarter = (vi)((vu)shifted + (uint32_t)k);
            vf sine = ({_horner("t", _SINE)}) * r, cosine = {_horner("t", _COSINE)};
            vf y = $vselect((quarter & 1) == 0, sine, cosine);
            return (vf)((vu)y ^ ((vu)quarter >> 1 << 31));""",
        "vf vsin(vf x)": f"{by_library('$vabs(x) > 8000', 'sinf(x[l])')}return $vwave(x, 0);",
        "vf vcos(vf x)": f"{by_library('$vabs(x) > 8000', 'cosf(x[l])')}return $vwave(x, 1);",
        "vf verf(vf x)": erf,
        "vf vgelu(vf x)": f"""vf size = $vbelow($vsplat({4.25 if coarse else 5.5}f), $vabs(x));
            vf root = {_horner("size", _COARSE_TAIL if coarse else _TAIL)};
            return $vabove($vsplat(0), x) - size * ((root * root) * (root * root));""",
        "vf vlog(vf x)": f"""
            vi tiny = x < 0x1p-126f;
            vu bits = (vu)$vselect(tiny, x * 0x1p24f, x) - 0x3f3504f3u;
            vf m = (vf)((bits & 0x7fffffu) + 0x3f3504f3u), s = (m - 1) / (m + 1), t = s * s;
            vf e = __builtin_convertvector(((vi)bits >> 23) - (tiny & 24), vf);
            vf y = ({_horner("t", _LOG)}) * s + e * 0.693147181f;
            y = $vselect(x < INFINITY, y, x);
            return $vselect(x <= 0, $vselect(x == 0, $vsplat(-INFINITY), $vsplat(NAN)), y);""",
        # The error grows with the exponent, so large ones go to libm with the odd cases.
        "vf vpow(vf x, vf y)": "const vf t = $vlog(x) * y;\n"
        + "const vi nil = ((vi)x == 0) & (y > 0);\n"
        + by_library("~(nil | ($vabs(t) < 16))", "powf(x[l], y[l])")
        + "return $vexp(t);",
    }
