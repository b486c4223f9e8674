"""The .tflite files in the real Arm NN: Debian's python3-pyarmnn, on its reference backend."""

import subprocess
from pathlib import Path

import mobile_models
import numpy as np
import pytest
from converted import Lite, assert_close, quantized, random_feed
from text_models import prepare, run

PYTHON = "/usr/bin/python3"

pytestmark = pytest.mark.skipif(
    not Path("/usr/lib/python3/dist-packages/pyarmnn").exists(), reason="needs python3-pyarmnn"
)


def assert_right_in_armnn(model, folder, tolerance, **options):
    feed = random_feed(model)
    (folder / "model.tflite").write_bytes(Lite(model, feed, **options).data)
    np.savez(folder / "inputs.npz", **feed)
    script = Path(__file__).with_name("run_armnn.py")
    command = [PYTHON, "-I", script, "model.tflite", "inputs.npz", "outputs.npz"]
    subprocess.run(command, cwd=folder, check=True)
    (actual,) = np.load(folder / "outputs.npz").values()
    assert_close(actual, run(prepare(model, **options), **feed)[0], tolerance)


@pytest.mark.parametrize("make", [mobile_models.keyword_spotter, mobile_models.mobilenet])
def test_float_classifiers(make, tmp_path):
    assert_right_in_armnn(make(), tmp_path, 1e-5)


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_keyword_spotter_in_int8(per_channel, tmp_path):
    net = mobile_models.keyword_spotter()
    int8 = quantized(net, random_feed(net), per_channel=per_channel)
    assert_right_in_armnn(int8, tmp_path, 2.5 / 255)  # two steps


@pytest.mark.parametrize("output", ["head", "output0"])
def test_a_detector_before_and_after_its_decode(output, tmp_path):
    assert_right_in_armnn(mobile_models.detector(), tmp_path, 1e-5, output=output)
