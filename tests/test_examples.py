"""The Python programs in examples/, on small models, against onnxruntime."""

import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import small_models
from PIL import Image
from text_models import run

from onnxcc.base.arrays import Port


@pytest.fixture
def example(tmp_path):
    def start(name, model, *arguments):
        onnx.save(model, tmp_path / "model.onnx")
        line = [sys.executable, small_models.ROOT / "examples" / name, "model.onnx", *arguments]
        return subprocess.check_output(line, cwd=tmp_path, text=True).splitlines()

    return start


def pictures(folder, count, height, width):
    """Writes noisy images of several colours, and gives them as a model takes them."""
    random = np.random.default_rng(0)
    tints = random.random((count, 1, 1, 3))
    pixels = np.uint8(random.integers(128, 256, (count, height, width, 3)) * tints)
    folder.mkdir()
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return np.float32(pixels.transpose(0, 3, 1, 2)) / 255


def test_detection(example, tmp_path):
    model, x = small_models.segmenter(), pictures(tmp_path / "photos", 1, 640, 640)
    onnx.helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog', 2: 'fox'}"})
    rows = run(model, images=x)[0][0]
    number, anchor = np.unravel_index(rows[4:7].argmax(), rows[4:7].shape)
    threshold = np.sort(rows[4:7].max(0))[-40]
    lines = example("detect.py", model, "photos/0.png", "out.png", f"--threshold={threshold}")
    name, _, *box = lines[0].split()
    centre, size = rows[:2, anchor], rows[2:4, anchor]
    assert name == ["cat", "dog", "fox"][number] and 1 < len(lines) <= 40
    np.testing.assert_allclose(np.int64(box), [*centre - size / 2, *centre + size / 2], atol=0.51)
    before, after = (np.asarray(Image.open(tmp_path / f)) for f in ("photos/0.png", "out.png"))
    across, down = centre.clip(0, 639).astype(int)
    assert (before[:, across] != after[:, across]).any() and (before[down] != after[down]).any()


def test_detection_keeps_one_box_for_each_object_of_a_wide_image():
    class Fixed:
        inputs = (Port("images", np.uint8, (1, 100, 100, 3)),)

        def run(self, feed):
            assert (feed["images"][0, :50] == 0).all() and (feed["images"][0, 50:] == 114).all()
            rows = [[20, 20, 10, 10, 0.75, 0], [21, 20, 10, 10, 0.6, 0], [21, 20, 10, 10, 0, 0.5]]
            return {"rows": np.float32(rows).T[None]}

    detect = runpy.run_path(small_models.ROOT / "examples/detect.py")["detect"]
    found = list(detect(Fixed(), Image.new("RGB", (200, 100)), 0.25))
    assert found == [([30, 30, 50, 50], 0, 0.75), ([32, 30, 52, 50], 1, 0.5)]


def test_video_with_state(example, tmp_path):
    model, frames = small_models.matting(), pictures(tmp_path / "frames", 3, 24, 32)
    example("matting.py", model, "frames", "out")
    states = [np.zeros((1, 1, 1, 1), np.float32)] * 4
    for number, frame in enumerate(frames):
        feed = {f"r{k}i": state for k, state in enumerate(states, 1)}
        fgr, pha, *states = run(model, src=frame[None], downsample_ratio=np.float32([0.25]), **feed)
        written = np.asarray(Image.open(tmp_path / f"out/{number}.png")).transpose(2, 0, 1)
        np.testing.assert_allclose(written, 255 * np.concatenate([fgr[0], pha[0]]), atol=0.51)


def test_process_pool(example, tmp_path):
    model, x = small_models.classifier(), pictures(tmp_path / "photos", 6, 224, 224)
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    classes = run(model, images=(x - mean) / deviation)[0].argmax(1)
    assert len(set(classes)) > 1
    assert example("process_pool.py", model, "photos") == [
        f"{k}.png {number}" for k, number in enumerate(classes)
    ]
