"""Values at the edges: NaN, infinities, denormals, division by zero, and indices out of range."""

import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from text_models import parse

import onnxcc

# Long enough to fill vectors and leave a tail.
SPECIAL = np.resize(np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -1.5, 2, 3e38, -100]), 37)
_ERF = np.vectorize(math.erf)


def _softmax(x):
    powers = np.exp(x - x.max())
    return powers / powers.sum()


# What each node makes of x, in float64.
FLOAT_NODES = {
    "Relu(x)": lambda x: np.maximum(x, 0),
    "LeakyRelu<alpha=0.5>(x)": lambda x: np.where(x < 0, x / 2, x),
    "Clip(x, zero, one)": lambda x: np.clip(x, 0, 1),
    "Clip(x, low, high)": lambda x: x,
    "Sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)),
    "HardSigmoid(x)": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "Softplus(x)": lambda x: np.logaddexp(x, 0),
    "Elu(x)": lambda x: np.where(x < 0, np.expm1(x), x),
    "Tanh(x)": np.tanh,
    "Erf(x)": _ERF,
    "Exp(x)": np.exp,
    "Log(x)": np.log,
    "Sqrt(x)": np.sqrt,
    "Floor(x)": np.floor,
    "Ceil(x)": np.ceil,
    "Round(x)": np.rint,
    "Sign(x)": np.sign,
    "Reciprocal(x)": np.reciprocal,
    "Min(x, one)": lambda x: np.minimum(x, 1),
    "Max(one, x)": lambda x: np.maximum(x, 1),
    "Mul(x, zero)": lambda x: x * 0,
    "Mul(x, tiny)": lambda x: x * float(np.float32(1e-41)),
    "Sub(x, x)": lambda x: x - x,
    "Div(x, x)": lambda x: x / x,
    "Add(x, low)": lambda x: x - np.inf,
    "Add(x, nan)": lambda x: x + np.nan,
    "Pow(x, zero)": lambda x: x**0,
    "Equal(x, x)": lambda x: x == x,
    "GreaterOrEqual(x, zero)": lambda x: x >= 0,
    "Cast<to=9>(x)": lambda x: x != 0,
    "Cast<to=10>(x)": lambda x: x.astype(np.float16),
    "Cast<to=16>(x)": lambda x: x.astype(ml_dtypes.bfloat16),
    "ReduceMax<keepdims=0>(x)": np.max,
    "ReduceMin<keepdims=0>(x)": np.min,
    "ArgMax<keepdims=0>(x)": np.argmax,
    "Softmax(x)": _softmax,
}
_CONSTANTS = {"zero": 0, "one": 1, "low": -np.inf, "high": np.inf, "nan": np.nan, "tiny": 1e-41}


def side_by_side(inputs, nodes, **weights):
    """A model with an output for each node. Its declared types are wrong, and must not matter."""
    outputs = ", ".join(f"float y{k}" for k in range(len(nodes)))
    body = "\n".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    return onnxcc.compile(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", 18, **weights))


@cache
def float_results(folded):
    weights = {name: np.float32(value) for name, value in _CONSTANTS.items()}
    if folded:
        return side_by_side("", FLOAT_NODES, x=SPECIAL, **weights).run({})
    return side_by_side("float[n] x", FLOAT_NODES, **weights).run({"x": SPECIAL})


@pytest.mark.parametrize("folded", [False, True], ids=["computed", "folded"])
@pytest.mark.parametrize("node", FLOAT_NODES)
def test_special_floats(node, folded):
    actual = float_results(folded)[f"y{list(FLOAT_NODES).index(node)}"]
    with np.errstate(all="ignore"):
        expected = np.asarray(FLOAT_NODES[node](SPECIAL.astype(np.float64))).astype(actual.dtype)
    # Functions that decay may give zero for a denormal. Arithmetic may not.
    slack = 0 if node.startswith(("Mul", "Relu", "Clip", "Min")) else 2e-38
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-6, slack)


def test_the_floating_point_mode_is_left_alone():
    float_results(folded=False)
    assert np.float32(1e-40) * np.float32(0.5) > 0


def test_minus_infinity_masks_a_softmax():
    (y,) = side_by_side("float[n] x", ["Softmax(x)"]).run({"x": [-np.inf, 1.0] * 20}).values()
    np.testing.assert_allclose(y, [0, 0.05] * 20, 1e-6)


@pytest.mark.parametrize("name", ["int8", "int32", "int64"])
def test_integer_division_cannot_trap(name):
    nodes = ["Div(a, b)", "Mod(a, b)", "Mod<fmod=1>(a, b)", "Div(a, zero)"]
    model = side_by_side(f"{name}[n] a, {name}[n] b", nodes, zero=np.zeros((), name))
    least = int(np.iinfo(name).min)
    results = model.run({"a": [7, least, -7, 7] * 5, "b": [0, -1, 2, -2] * 5})
    assert [y[:4].tolist() for y in results.values()] == [
        [0, least, -3, -3],
        [0, 0, 1, -1],
        [0, 0, -1, 1],
        [0, 0, 0, 0],
    ]


def test_wide_types_keep_every_digit():
    nodes = [
        "Add(d, d)",
        "ReduceSum(d)",
        "MatMul(d, d)",
        "Exp(d)",
        "Div(u, three)",
        "Max(u, three)",
    ]
    model = side_by_side("double[n] d, uint64[n] u", nodes, three=np.uint64(3))
    d, u = 1 + np.arange(19) * 2.0**-40, np.full(19, 2**64 - 2, np.uint64)
    *reals, third, most = model.run({"d": d, "u": u}).values()
    for actual, expected in zip(reals, (d + d, d.sum(), d @ d, np.exp(d)), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-15)
    assert (third.tolist(), most.tolist()) == ((u // 3).tolist(), u.tolist())


INDEXED = {
    "Gather": "y = Gather(x, i)",
    "GatherElements": "y = GatherElements(x, i)",
    "GatherND": "j = Unsqueeze(i, last) y = GatherND(x, j)",
    "ScatterElements": "u = Cast<to=1>(i) y = ScatterElements(x, i, u)",
    "ScatterND": "u = Cast<to=1>(i) j = Unsqueeze(i, last) y = ScatterND(x, j, u)",
}


@pytest.mark.parametrize("op", INDEXED)
def test_an_index_out_of_range_is_an_error(op):
    text = f"g (float[n] x, int64[m] i) => (float[k] y) {{ {INDEXED[op]} }}"
    model, x = onnxcc.compile(parse(text, last=[-1])), np.float32([1, 2, 3])
    assert len(model.run({"x": x, "i": [2, -3, 0]})["y"]) == 3
    for index in (3, -4, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(onnxcc.InputError, match=f'{op} "y" gets the index'):
            model.run({"x": x, "i": [0, index, 1]})
    with pytest.raises(onnxcc.InputError, match="axis of size 0"):
        model.run({"x": x[:0], "i": [0]})
    assert model.run({"x": x[:0], "i": []})["y"].size == 0


def test_coordinates_that_are_not_finite_stay_in_bounds():
    nodes = [
        "GridSample(x, grid)",
        'GridSample<mode="nearest", padding_mode="reflection">(x, grid)',
    ]
    nodes += ['GridSample<mode="bicubic", padding_mode="border">(x, grid)']
    model = side_by_side("float[1,1,4,4] x, float[1,1,n,2] grid", nodes)
    grid = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e19, 1e10, 0, 0]).reshape(1, 1, 4, 2)
    for y in model.run({"x": np.ones((1, 1, 4, 4)), "grid": grid}).values():
        assert y[0, 0, 0, -1] == pytest.approx(1)


@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(s)",
        "y = Expand(x, s)",
        "y = Tile(x, s)",
        "y = Reshape(x, s)",
        "p = Concat<axis=0>(s, s) y = Pad(x, p)",
        'y = Resize(x, "", "", s)',
        "e = Expand(x, s) t = CumSum(e, zero) y = ReduceSum(t)",
        "n = ReduceMax<keepdims=0>(s) r = Range(zero, n, one) y = Expand(r, s)",
    ],
)
def test_sizes_that_overflow_are_an_error(body):
    text = f"g (float[1,1,1] x, int64[3] s) => (float[a,b,c] y) {{ {body} }}"
    model, x = onnxcc.compile(parse(text, zero=0, one=1)), np.ones((1, 1, 1))
    assert model.run({"x": x, "s": [1, 1, 1]})["y"].size
    for sizes in ([2**22] * 3, [2**31 - 1] * 3, [2**32, 2**32, 1], [2**63 - 1] * 3, [-9, -9, 1]):
        with pytest.raises(onnxcc.InputError):
            model.run({"x": x, "s": sizes})


def test_a_huge_count_is_not_cut_short():
    text = "g (int64 n) => (y) { r = Range(zero, n, one)  y = ReduceMax<keepdims=0>(r) }"
    model = onnxcc.compile(parse(text, zero=0, one=1))
    assert model.run({"n": 10})["y"] == 9
    with pytest.raises(onnxcc.InputError, match="the limit"):
        model.run({"n": 2**40})


@pytest.mark.parametrize("kind", ["float", "float16", "double"])
def test_the_phase_of_a_negative_real_bin_is_plus_pi_in_an_exported_atan2(kind):
    text = f"""g ({kind}[2, 8, 1] x) => ({kind}[] spectrum, bool[] above) {{
        spectrum = DFT <onesided = 1> (x)
        imaginary = Gather <axis = 2> (spectrum, one)
        level = CastLike(zero, x)
        above = Greater(imaginary, level)
    }}"""
    model = onnxcc.compile(parse(text, 17, one=1, zero=0))
    x = np.array([[-3, 1, -2, 0, -4, 1, -1, 2], [3, 1, 2, 0, 4, 1, 1, 2]], model.inputs[0].dtype)
    spectrum, above = model.run({"x": x[..., None]}).values()
    assert above[:, [0, 4]].tolist() == [[True, True], [False, False]]
    assert np.abs(spectrum[:, [0, 4], 1]).max() < np.finfo(x.dtype).eps / 100


@pytest.mark.parametrize(
    ("size", "lengths"), [("n", (1, 2, 3, 12, 64, 127, 65536, 100_003)), ("134", (134,))]
)
def test_a_dft_of_any_length(size, lengths):
    """The longest would take minutes in quadratic time."""
    text = f"""g (double[3, {size}, 2] x) => (double[] forward, double[] backward) {{
        forward = DFT(x)  backward = DFT <inverse = 1> (x)
    }}"""
    model = onnxcc.compile(parse(text, 17))
    for n in lengths:
        x = np.random.default_rng(n).standard_normal((3, n, 2))
        for y, reference in zip(model.run({"x": x}).values(), (np.fft.fft, np.fft.ifft)):
            expected = reference(x @ [1, 1j])
            np.testing.assert_allclose(y @ [1, 1j], expected, 0, 1e-13 * np.abs(expected).max())


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_long_rows_with_ties_and_nans(largest):
    text = f"""g (float[3, n] x, int64[1] k) => (float[] y, int64[] places) {{
        y, places = TopK <largest = {largest}> (x, k)
    }}"""
    model = onnxcc.compile(parse(text))
    x = np.random.default_rng(0).integers(0, 300, (3, 1000)).astype(np.float32)
    x[1], x[2, [0, 1, 400, 999]] = np.sort(x[1]), np.nan
    keys = np.nan_to_num(x, nan=1000) * (-1 if largest else 1)
    for k in (0, 1, 3, 7, 129, 1000):
        y, places = model.run({"x": x, "k": [k]}).values()
        np.testing.assert_array_equal(places, np.argsort(keys, stable=True)[:, :k])
        np.testing.assert_array_equal(y, np.take_along_axis(x, places, 1))
