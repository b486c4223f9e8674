"""Each model flag, through the command line, against the same steps done in NumPy."""

import os
import random

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from text_models import floats, parse

W, B = floats(4, 3, 3, 3), floats(4, seed=1)
MODEL = parse(
    """g (float[1, 3, 6, 5] x, float[1] gain) => (float[] y) {
        features = Conv <pads = [1, 1, 1, 1]> (x, w, b)
        active = Relu(features)
        y = Mul(active, gain)
    }""",
    w=W,
    b=B,
)
X, WIDE, GAIN = floats(1, 3, 6, 5), floats(2, 3, 4, 9), np.float32([0.5])
FRAME = np.random.default_rng(0).integers(0, 256, (2, 7, 9, 3), np.uint8)
MEAN, SCALE = np.float32([10, 20, 30]).reshape(3, 1, 1), np.float32([2, 4, 5]).reshape(3, 1, 1)


def features(x, stored=np.float32):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, stored(W)) + stored(B)[:, None, None]


def whole(x, stored=np.float32):
    return features(x, stored).clip(0) * GAIN


def last(x):
    return x.transpose(0, 2, 3, 1)


def result(command, flags, **feed):
    onnx.save(MODEL, "model.onnx")
    np.savez("data.npz", **feed)
    command("run", "model.onnx", "data.npz", "-o", "out.npz", *flags.split())
    with np.load("out.npz") as saved:
        (array,) = saved.values()
    return array


CASES = {
    "--input x[?,3,-1,2..9]": (WIDE, whole(WIDE)),
    "--input x{i8}": (np.int8(X * 9), whole(np.int8(X * 9))),
    "--input_shape [2,3,4,9],[1]": (WIDE, whole(WIDE)),
    "--batch 2": (floats(2, 3, 6, 5), whole(floats(2, 3, 6, 5))),
    "-b 2": (floats(2, 3, 6, 5), whole(floats(2, 3, 6, 5))),
    "--reverse_input_channels": (X, whole(X[:, ::-1])),
    "--mean_values x[10,20,30]": (X, whole(X - MEAN)),
    "--scale-values x(2,4,5)": (X, whole(X / SCALE)),
    "--layout x(nchw->nhwc)": (last(X), whole(X)),
    "--layout y(nchw->nhwc)": (X, last(whole(X))),
    "--source_layout x(nchw) --target_layout x(nhwc)": (last(X), whole(X)),
    "--compress_to_fp16": (X, whole(X, np.float16)),
    "--compress_to_fp16=True": (X, whole(X, np.float16)),
    "--compress_to_fp16=False": (X, whole(X)),
    "--compress_to_fp16 False": (X, whole(X)),
    "--compress-to-fp16 yes --reverse_input_channels off": (X, whole(X, np.float16)),
    "--data_type FP16": (X, whole(X, np.float16)),
}


@pytest.mark.parametrize("flags", CASES)
def test_one_flag(command, flags):
    x, expected = CASES[flags]
    np.testing.assert_allclose(result(command, flags, x=x, gain=GAIN), expected, 1e-5, 2e-5)


@pytest.mark.parametrize(
    ("flags", "feed", "expected"),
    [
        ("--input gain->0.5", {"x": X}, whole(X)),
        ("--freeze_placeholder_with_value gain->0.5", {"x": X}, whole(X)),
        ("--input gain->0.5 --scale 4", {"x": X}, whole(X / 4)),
        ("--input active -s 4", {"active": features(X), "gain": GAIN}, features(X) * GAIN / 4),
        ("--output features", {"x": X}, features(X)),
        ("--input features --output active", {"features": features(X)}, features(X).clip(0)),
    ],
)
def test_freezing_and_cutting(command, flags, feed, expected):
    np.testing.assert_allclose(result(command, flags, **feed), expected, 1e-5, 2e-5)


def test_a_camera_frame_with_the_flags_in_any_order(command):
    flags = [
        "--input x[1..2,3,?,?]{u8},gain->0.5",
        "--layout x(nchw->nhwc),y(nchw->nhwc)",
        "--reverse_input_channels",
        "--mean_values [10,20,30]",
        "--scale_values [2,4,5]",
    ]
    expected = last(whole((FRAME.transpose(0, 3, 1, 2)[:, ::-1] - MEAN) / SCALE))
    for seed in range(12):
        random.Random(seed).shuffle(flags)
        np.testing.assert_allclose(result(command, " ".join(flags), x=FRAME), expected, 1e-5, 1e-3)


def test_a_bound_is_enforced(command):
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", WIDE)
    done = command("run", "model.onnx", "x.npy", "--input", "x[?,3,?,2..8],gain->1", status=1)
    assert '"x" is 2x3x4x9' in done.err


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        ("--no-check", "Makefile"),
        ("--check no", "Makefile"),
        ("--no-check=1 --library 0", "Makefile"),
        ("--no_check False", "test_vector.bin"),
    ],
)
def test_a_switch_takes_a_value(command, flags, written):
    onnx.save(MODEL, "model.onnx")
    command("export", "model.onnx", "-o", "c", *flags.split())
    assert os.path.exists(f"c/{written}")
    assert os.path.exists("c/test_vector.bin") == (written == "test_vector.bin")


def test_a_doubtful_value_of_a_switch_is_refused(command):
    onnx.save(MODEL, "model.onnx")
    line = ["export", "model.onnx", "-o", "m.xml", "--no-check", "--compress_to_fp16"]
    assert '"Flase" does not exist' in command(*line, "Flase", status=1).err
    os.mkdir("0")
    assert "or a path" in command(*line, "0", status=1).err
