"""Floats of eight bits or fewer, at every code and every point of rounding, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from text_models import parse

import onnxcc
from onnxcc.base.dtypes import MINIFLOATS


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", MINIFLOATS, ids=str)
def test_casts(dtype):
    info, to = ml_dtypes.finfo(dtype), helper.np_dtype_to_tensor_dtype(dtype)
    codes = np.arange(2**info.bits, dtype=np.uint8).view(dtype)
    exact = codes.astype(np.float32)
    # Every float16 of 5 significant bits is a tie or a number in these types, at three scales.
    points = (np.arange(2**16, dtype=np.uint16) & 0xFFC0).view(np.float16)[::64].astype(np.float32)
    points = np.concatenate([points, points / 256, points * 256])
    x = np.concatenate(
        [np.nextafter(points, np.float32(side)) for side in (-np.inf, np.inf)] + [points]
    )
    x = x if np.isnan(exact).any() else x[~np.isnan(x)]
    model = parse(
        f"""g (float[n] x, float[m] codes) => (stored, fused, clipped, read) {{
            stored = Cast<to={to}, saturate=0>(x)
            a = Cast<to={to}, saturate=0>(x)  fused = Cast<to=1>(a)
            b = Cast<to={to}>(x)  clipped = Cast<to=1>(b)
            read = Cast<to=1>(codes) }}""",
        23,
    )
    model.graph.input[1].type.tensor_type.elem_type = to
    results = onnxcc.compile(model).run({"x": x, "codes": codes}).values()
    most = float(info.max)
    expected = [x.astype(dtype), x.astype(dtype), x.clip(-most, most).astype(dtype), exact]
    for actual, wanted in zip(results, expected):
        actual, wanted = actual.astype(np.float32), wanted.astype(np.float32)
        np.testing.assert_array_equal(actual, wanted)
        assert (np.signbit(actual) == np.signbit(wanted))[wanted == 0].all()


def test_litert_refuses_to_round_to_float8(tmp_path):
    model = parse("g (float[4] x) => (float[4] y) { a = Cast<to=17>(x)  y = Cast<to=1>(a) }", 19)
    with pytest.raises(onnxcc.UnsupportedError, match="float8_e4m3fn"):
        onnxcc.export(model, tmp_path / "model.tflite", format="litert", check=False)
