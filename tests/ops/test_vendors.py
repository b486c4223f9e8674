"""Operators that onnxruntime lacks, against NumPy forms of their published definitions."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from text_models import floats, parse, run

import onnxcc


def apply(domain, op, *inputs, outputs=1, **attributes):
    """Run one node, with every input fed."""
    feed = {f"x{k}": np.asarray(x, np.float32) for k, x in enumerate(inputs)}
    names = [f"y{k}" for k in range(outputs)]
    node = helper.make_node(op, list(feed), names, domain=domain, **attributes)
    given = [helper.make_tensor_value_info(name, 1, x.shape) for name, x in feed.items()]
    graph = helper.make_graph([node], "g", given, [ValueInfoProto(name=name) for name in names])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    return list(onnxcc.compile(model).run(feed).values())


QONNX = "qonnx.custom_op.general"
HALVES = np.float32([5.5, 2.5, 1.6, 1.1, 1, -1, -1.1, -1.6, -2.5, -5.5])


@pytest.mark.parametrize(
    ("mode", "positives", "negatives"),
    [
        ("ROUND", [6, 2, 2, 1, 1], [1, 1, 2, 2, 6]),
        ("CEIL", [6, 3, 2, 2, 1], [1, 1, 1, 2, 5]),
        ("floor", [5, 2, 1, 1, 1], [1, 2, 2, 3, 6]),
        ("UP", [6, 3, 2, 2, 1], [1, 2, 2, 3, 6]),
        ("DOWN", [5, 2, 1, 1, 1], [1, 1, 1, 2, 5]),
        ("HALF_UP", [6, 3, 2, 1, 1], [1, 1, 2, 3, 6]),
        ("HALF_DOWN", [5, 2, 2, 1, 1], [1, 1, 2, 2, 5]),
    ],
)
def test_quant_rounds(mode, positives, negatives):
    (y,) = apply(QONNX, "Quant", HALVES / 4, 0.25, 0, 8, rounding_mode=mode)
    assert (4 * y).tolist() == positives + [-n for n in negatives]


@pytest.mark.parametrize(
    ("signed", "narrow", "bits", "low", "high"),
    [(1, 0, 3, -4, 3), (1, 1, 3, -3, 3), (0, 0, 3, 0, 7), (0, 1, 3, 0, 6), (1, 0, 1, -1, 1)],
)
def test_quant_saturates_by_channel(signed, narrow, bits, low, high):
    x, scale, zero = np.tile([-99, 99], (2, 20)), np.float32([[0.5], [2]]), np.float32([[1], [0]])
    (y,) = apply("onnx.brevitas", "Quant", x, scale, zero, bits, signed=signed, narrow=narrow)
    np.testing.assert_array_equal(y, (np.where(x < 0, low, high) - zero) * scale)


def test_the_other_quantizers():
    assert apply(QONNX, "BipolarQuant", [-3, 0, 0.1], 0.5)[0].tolist() == [-0.5, 0.5, 0.5]
    x = np.arange(-40, 40)
    np.testing.assert_array_equal(apply(QONNX, "Trunc", x / 2, 0.5, 0, 8, 6)[0], x // 4 / 2)
    (y,) = apply(QONNX, "Trunc", x / 2, 0.5, 0, 8, 2, 4)
    np.testing.assert_array_equal(y, np.clip(x // 4, -8, 7) * 2)


def test_mmdeploys_deformable_convolutions():
    x, w, b = floats(2, 4, 7, 8), floats(6, 2, 3, 2), floats(6)
    offset, mask = floats(2, 24, 4, 10), floats(2, 12, 4, 10)
    shared = "strides=[2,1], dilations=[1,2], pads=[1,2,1,2], group=2, offset_group=2"
    twin = parse(
        f"""g () => (float[] modulated, float[] plain) {{
            modulated = DeformConv<{shared}>(x, w, offset, b, mask)
            plain = DeformConv<{shared}>(x, w, offset) }}""",
        19,
        x=x,
        w=w,
        b=b,
        offset=offset,
        mask=mask,
    )
    given = {"stride": [2, 1], "dilation": [1, 2], "groups": 2, "deform_groups": 2}
    actual = apply(
        "mmdeploy", "MMCVModulatedDeformConv2d", x, offset, mask, w, b, padding=[1, 2], **given
    )
    actual += apply("mmdeploy", "MMCVDeformConv2d", x, offset, w, padding=[1, 1, 2, 2], **given)
    np.testing.assert_allclose(actual, run(twin), atol=1e-5)


def test_mmdeploys_grid_sampler():
    x, grid = floats(1, 2, 5, 6), floats(1, 3, 4, 2)
    node = 'y = GridSample<mode="nearest", padding_mode="border", align_corners=1>(x, grid)'
    twin = parse(f"g () => (float[] y) {{ {node} }}", 16, x=x, grid=grid)
    modes = {"interpolation_mode": 1, "padding_mode": 1, "align_corners": 1}
    np.testing.assert_array_equal(apply("mmdeploy", "grid_sampler", x, grid, **modes), run(twin))


def suppressed(boxes, scores, most, background_class=-1, class_agnostic=0):
    """One image's detections, as (box, score, class), from corners for each row and class."""

    def overlap(a, b):
        shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept = []
    for place in sorted(np.ndindex(scores.shape), key=lambda place: -scores[place]):
        rivals = [box for box, _, kind in kept if class_agnostic or kind == place[1]]
        wanted = scores[place] >= 0.6 and place[1] != background_class
        if wanted and all(overlap(box, boxes[place]) < 0.3 for box in rivals):
            kept.append((boxes[place], scores[place], place[1]))
    return kept[:most]


@pytest.mark.parametrize(
    ("form", "most", "options"),
    [
        ("corners", 7, {}),
        ("by class", 50, {"background_class": 0}),
        ("centres", 50, {"class_agnostic": 1}),
        ("anchors", 50, {}),
    ],
)
def test_efficient_nms(form, most, options):
    raw, logits = floats(2, 20, 3 if form == "by class" else 1, 4) / 3, floats(2, 20, 3, seed=1)
    anchors = np.abs(floats(1, 20, 1, 4, seed=2)) + 1
    centres = raw[..., :2] * anchors[..., 2:] + anchors[..., :2]
    sizes = np.exp(raw[..., 2:]) * anchors[..., 2:]
    corners = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
    scores = 1 / (1 + np.exp(-logits))
    inputs = {
        "corners": (corners[:, :, 0], scores),
        "by class": (corners, scores),
        "centres": (np.concatenate([centres, sizes], -1), scores),
        "anchors": (raw[:, :, 0], logits, anchors[:, :, 0]),
    }[form]
    attributes = {"score_threshold": 0.6, "iou_threshold": 0.3, "max_output_boxes": most}
    attributes |= {
        "box_coding": form in ("centres", "anchors"),
        "score_activation": form == "anchors",
    }
    counts, *results = apply("TRT", "EfficientNMS_TRT", *inputs, outputs=4, **attributes, **options)
    for image, (count,) in enumerate(counts):
        kept = suppressed(
            np.broadcast_to(corners[image], (20, 3, 4)), scores[image], most, **options
        )
        assert count == len(kept) > 0
        for actual, expected in zip(results, zip(*kept)):
            np.testing.assert_allclose(actual[image, :count], expected, atol=1e-5)
            assert not actual[image, count:].any()
