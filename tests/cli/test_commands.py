"""The command line: what each command prints and writes, and how it refuses."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from text_models import floats, parse, run

from onnxcc.cli.commands import app

NECK = parse(
    """g (float[n, 3, height, width] images) => (float[] y) <float[4] twice = {1, 1, 2, 2}> {
        [down] conv_out = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (images, w)
        [act] relu_out = Relu(conv_out)
        [up] large = Resize(relu_out, , twice)
        [join] y = Concat <axis = 1> (images, large)
    }""",
    w=floats(4, 3, 3, 3),
)
X = floats(2, 3, 8, 6)


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(NECK, tmp_path / "neck.onnx")
    np.save(tmp_path / "x.npy", X)


def test_run_saves_outputs_and_dumps(command):
    done = command("run", "neck.onnx", "x.npy", "-o", "out.npz", "--dump", "*_out")
    assert "float32[2, 7, 8, 6]" in done.out and not done.err
    with np.load("out.npz") as saved:
        assert list(saved) == ["y", "conv_out", "relu_out"]
        np.testing.assert_allclose(saved["y"], run(NECK, images=X)[0], atol=1e-5)
        np.testing.assert_array_equal(saved["relu_out"], saved["conv_out"].clip(0))
        np.testing.assert_array_equal(saved["relu_out"], saved["y"][:, 3:, ::2, ::2])


def test_random_inputs_are_announced_and_seeded(command):
    first, second = command("run", "neck.onnx"), command("run", "neck.onnx")
    assert "seeded random values" in first.err and first == second


@pytest.mark.parametrize(
    ("size", "flags", "shape"),
    [
        ((30, 20), [], "[1, 7, 20, 30]"),
        ((31, 21), [], "[1, 7, 20, 30]"),
        ((99, 3), ["--input", "images[1,3,8..64,8..64]"], "[1, 7, 8, 64]"),
        ((31, 21), ["--layout", "images(nchw->nhwc)"], "[1, 7, 20, 30]"),
    ],
)
def test_a_photo_goes_to_the_nearest_size_that_works(command, size, flags, shape):
    Image.new("RGB", size).save("photo.png")
    done = command("run", "neck.onnx", "photo.png", *flags)
    assert shape in done.out and ("resized" in done.err) == (size != (30, 20))


def test_state_is_carried_through_a_folder(command):
    text = "g (float[2] x, float[2] total) => (y, next) { next = Add(x, total)  y = Neg(next) }"
    onnx.save(parse(text), "sum.onnx")
    Path("frames").mkdir()
    for frame in (1, 2, 10):
        np.save(f"frames/{frame}.npy", np.float32([frame, 1]))
    command("run", "sum.onnx", "frames", "--state", "total=next", "-o", "out.npz")
    with np.load("out.npz") as saved:
        found = {name: array.tolist() for name, array in saved.items()}
    assert found == {"0/y": [-1, -1], "1/y": [-3, -2], "2/y": [-13, -3]}


def test_inspect_as_json(command):
    report = json.loads(command("inspect", "neck.onnx", "--json").out)
    shape = ["n", 3, "height", "width"]
    assert report["inputs"] == [{"name": "images", "dtype": "float32", "shape": shape}]
    sizes = {"n": 2, "height": 8, "width": 6}
    assert [eval(str(dim), sizes) for dim in report["tensors"]["conv_out"]["shape"]] == [2, 4, 4, 3]


def test_verify_exits_by_the_result(command):
    assert "within 0.001 of onnxruntime's" in command("verify", "neck.onnx", "x.npy").out
    Path("wrong.py").write_text(
        "from onnxcc.custom import Operators\n"
        "operators = Operators()\n"
        "operators.op('Relu')(lambda x: x)\n"
    )
    done = command("verify", "neck.onnx", "x.npy", "--plugin", "wrong.py", status=1)
    assert 'first tensor that differs is "relu_out", from Relu "act"' in done.out


def test_bench_lists_layers_and_peers(command):
    flags = ["--seconds", "0.05", "--threads", "1", "--layers", "--against", "onnxruntime"]
    lines = command("bench", "neck.onnx", "x.npy", *flags).out.splitlines()
    assert {"down", "all", "onnxcc", "onnxruntime"} <= {line.split()[0] for line in lines if line}


def test_ops(command):
    assert "Expand ai.onnx 8 13" in " ".join(command("ops").out.split())


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"image": X, "label": X}, ['"images"']),
        ({"images": X.astype(np.uint8)}, ['"images"', "uint8", "float32"]),
        ({"images": X[0]}, ['"images"', "3x8x6"]),
        ({"images": X[:, :2]}, ['"images"', "2x2x8x6"]),
        ({"images": X[:, :, :7]}, ['"images" is 2x3x7x6', 'Concat "join"', "6 and 8"]),
    ],
)
def test_bad_data_is_refused_and_nothing_is_written(command, arrays, words):
    np.savez("bad.npz", **arrays)
    done = command("run", "neck.onnx", "bad.npz", "-o", "out.npz", status=1)
    assert not done.out and not Path("out.npz").exists()
    assert all(word in done.err for word in ["error: ", *words]), done.err


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[conv] y = Conv(x, W74)", ['"W74"', 'Conv "conv"']),
        ("a = local.One(x)  b = Neg(a)  y = local.Two(b)", ["One", "Two", "--plugin"]),
    ],
)
def test_bad_models(command, body, words):
    onnx.save(parse(f"g (float[1, 1, 4] x) => (float[] y) {{ {body} }}"), "bad.onnx")
    message = command("run", "bad.onnx", status=1).err
    assert all(word in message for word in ['"bad.onnx"', *words]), message


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run nek.onnx", 1, 'Did you mean "neck.onnx"'),
        ("run neck.onnx absent.npy", 1, "absent.npy"),
        ("run neck.onnx x.npy -o absent/out.npz", 1, "cannot write"),
        ("run neck.onnx x.npy -o neck.onnx", 1, "is an input of this command"),
        ("inspect neck.onnx --html neck.onnx", 1, "is an input of this command"),
        ("run neck.onnx --dump relu_ot", 1, 'Did you mean "relu_out"'),
        ("run neck.onnx --state images", 1, "INPUT=OUTPUT"),
        ("run neck.onnx --input image[1,3,8,8]", 1, 'Did you mean "images"'),
        ("run neck.onnx --target cortex-m8", 1, "The target scalar runs on any core"),
        ("run neck.onnx --plugin absent.py", 1, "is not a file"),
        ("run neck.onnx --threads 0", 1, "1 or more"),
        ("run neck.onnx --threads many", 2, "--threads"),
        ("run neck.onnx --imput x", 2, "--input"),
        ("verify neck.onnx --runner qemu", 1, "--exported"),
        ("bench neck.onnx --against tvm", 2, "onnxruntime"),
        ("inspect neck.onnx --time --shapes_only", 1, "only one"),
        ("export neck.onnx", 2, "--out"),
        ("run", 2, "MODEL"),
        ("rnu neck.onnx", 2, "run"),
    ],
)
def test_mistakes(command, line, status, words):
    done = command(*line.split(), status=status)
    assert words in done.err.partition("error: ")[2] and not done.out
    assert onnx.load("neck.onnx") == NECK


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install "onnxcc[onnxruntime]"' in command("verify", "neck.onnx", status=1).err


@pytest.mark.parametrize("name", [name for name in app if not name.startswith("-")])
def test_help_has_an_example(command, name):
    assert f"$ onnxcc {name}" in command(name, "--help").out


def test_help_loads_no_large_package():
    code = (
        "import sys; from onnxcc.cli import main; main(['run', '--help'])\n"
        "assert not {'numpy', 'onnx', 'onnx_ir', 'jinja2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
