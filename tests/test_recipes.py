"""Follows each recipe in docs/recipes.md, and compares what comes of it with onnxruntime."""

import numpy as np
import onnx
import pytest
import small_models
from manual import follow, lay_out_files
from PIL import Image
from text_models import floats, run

from onnxcc.extras import import_openvino
from onnxcc.tools.export import Project

RECIPES = (small_models.ROOT / "docs/recipes.md").read_text("utf-8").split("\n## ")


@pytest.fixture
def recipe(command):
    def follow_one(title):
        (text,) = (each for each in RECIPES if each.startswith(title))
        lay_out_files()
        follow(text, command)

    return follow_one


def assert_agree(results, model, **feed):
    for output, expected in zip(model.graph.output, run(model, **feed)):
        np.testing.assert_allclose(results[output.name], expected, 1e-4, 1e-4, strict=True)


def litert(path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    return interpreter.Interpreter(path).get_signature_runner()


def test_yolov8_seg_to_c(recipe):
    recipe("YOLOv8-seg")
    project = Project.open("segmenter")
    project.make()
    for shape in [(1, 3, 224, 224), (2, 3, 32, 80)]:
        x = floats(*shape)
        assert_agree(project.run({"images": x}), small_models.segmenter(), images=x)


def test_yolov2_with_a_users_reshape(recipe):
    recipe("YOLOv2")
    project, x = Project.open("reorg"), floats(1, 3, 26, 26)
    project.make()
    assert_agree(project.run({"image": x}), small_models.reorg(), image=x)


def test_yolov3_on_android(recipe):
    recipe("YOLOv3")
    x = floats(1, 3, 416, 416)
    results = litert("yolov3.tflite")(image=x)
    assert len(results["indices"])
    assert_agree(results, small_models.suppressor(), image=x)


def test_video_matting(recipe):
    recipe("Robust Video Matting")
    model, runner = small_models.matting(), litert("matting.tflite")
    names = [f"r{k}i" for k in range(1, 5)]
    expected = dict.fromkeys(names, np.zeros((1, 1, 1, 1), np.float32))
    state = dict.fromkeys(names, np.zeros((1, 4, 16, 24), np.float32))
    for number in range(3):
        src = np.float32(Image.open(f"frames/{number}.png")).transpose(2, 0, 1)[None] / 255
        _, pha, *states = run(model, src=src, downsample_ratio=np.float32([0.25]), **expected)
        results = runner(src=src, **state)
        with np.load("mattes.npz") as saved:
            np.testing.assert_allclose([saved[f"{number}/pha"], results["pha"]], [pha] * 2, 1e-4)
        expected = dict(zip(names, states))
        state = {name: results[name.replace("i", "o")] for name in names}


def test_expand_in_openvino(recipe):
    recipe("A model with Expand")
    model, plain = small_models.expander(), onnx.load("plain.onnx")
    assert not {"Expand", "Tile"} & {node.op_type for node in plain.graph.node}
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = import_openvino().Core().compile_model("expand.xml", "CPU", settings)
    for x in (floats(1, 3, 9, 9), floats(2, 3, 5, 12)):
        assert_agree({"unit": run(plain, image=x)[0]}, model, image=x)
        assert_agree(compiled(255 * x[:, ::-1]), model, image=x)
