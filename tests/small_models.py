"""Small models of the same make as well-known ones, with seeded weights."""

import runpy
from pathlib import Path

import numpy as np
from text_models import floats, parse

ROOT = Path(__file__).parents[1]


def _weights(**shapes):
    return {
        name: floats(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def _integers(**values):
    return {name: np.int64(value) for name, value in values.items()}


def classifier():
    text = """g (float[batch, 3, height, width] images) => (float[batch, 10] scores) {
        conv1 = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (images, w1)
        relu1 = Relu(conv1)
        conv2 = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (relu1, w2)
        relu2 = Relu(conv2)
        pooled = GlobalAveragePool(relu2)
        flat = Flatten(pooled)
        scores = Gemm <transB = 1> (flat, w3)
    }"""
    return parse(text, 17, **_weights(w1=(8, 3, 3, 3), w2=(16, 8, 3, 3), w3=(10, 16)))


def segmenter():
    """As YOLOv8-seg: channels split by shape arithmetic, and a grid made by Range and Expand."""
    text = """g (float[batch, 3, height, width] images)
        => (float[batch, 9, anchors] output0, float[batch, 2, rows, columns] output1) {
        [stem] conv1 = Conv <strides = [8, 8]> (images, w1)
        [gate] gate1 = Sigmoid(conv1)
        fine = Mul(conv1, gate1)
        sizes = Shape(fine)
        channels = Gather(sizes, second)
        half = Div(channels, third)
        left = Slice(fine, first, half, second)
        [down] coarse = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (left, w2)
        up = Resize(coarse, , twice)
        [join] both = Concat <axis = 1> (fine, up)
        output1 = Conv(both, w3)
        head = Conv(both, w4)
        raw = Sigmoid(head)
        r = Gather(sizes, two)
        c = Gather(sizes, three)
        ys = Range(zero, r, one)
        xs = Range(zero, c, one)
        column = Unsqueeze(ys, second)
        plane = Shape <start = 2> (fine)
        grid_y = Expand(column, plane)
        grid_x = Expand(xs, plane)
        y3 = Unsqueeze(grid_y, first)
        x3 = Unsqueeze(grid_x, first)
        grid = Concat <axis = 0> (x3, y3)
        cells = Cast <to = 1> (grid)
        offsets, extents, scores = Split <axis = 1> (raw, parts)
        centres = Add(offsets, cells)
        grown = Mul(extents, stride)
        units = Concat <axis = 1> (centres, grown)
        boxes = Mul(units, stride)
        rows = Concat <axis = 1> (boxes, scores)
        output0 = Reshape(rows, flat)
    }"""
    return parse(
        text,
        17,
        **_weights(w1=(8, 3, 8, 8), w2=(8, 4, 3, 3), w3=(2, 16, 1, 1), w4=(9, 16, 1, 1)),
        **_integers(zero=0, one=1, two=2, three=3, first=[0], second=[1], third=[2]),
        **_integers(parts=[2, 2, 5], flat=[0, 0, -1]),
        twice=np.float32([1, 1, 2, 2]),
        stride=np.float32(8),
    )


def reorg():
    """As YOLOv2."""
    return runpy.run_path(ROOT / "examples/reorg/make_model.py")["make_model"]()


def suppressor():
    """As YOLOv3 from Keras: nodes out of order, a Loop that counts, and NonMaxSuppression."""
    text = """g (float[1, 3, height, width] image) => (float[1, ?, 4] boxes, int64[?, 3] indices) {
        head = Conv <strides = [8, 8]> (image, W74)
        flat = Reshape(head, rows)
        raw = Sigmoid(flat)
        corners, scores = Split <axis = 1, split = [4, 2]> (raw)
        sizes = Shape(flat)
        count = Gather(sizes, two)
        end, numbers = Loop(count, yes, start) <body = step (int64 k, bool on, int64 at)
            => (bool go, int64 next, int64 place) {
            go = Identity(on)
            next = Add(at, one)
            place = Identity(at)
        }>
        cells = Cast <to = 1> (numbers)
        places = Mul(cells, pitch)
        moved = Add(corners, places)
        boxes = Transpose <perm = [0, 2, 1]> (moved)
        indices = NonMaxSuppression(boxes, scores, most, overlap, floor)
    }"""
    model = parse(
        text,
        11,
        **_weights(W74=(6, 3, 8, 8)),
        **_integers(rows=[1, 6, -1], start=0, one=1, two=2, most=[5]),
        yes=True,
        pitch=np.float32(0.0625),
        overlap=np.float32([0.3]),
        floor=np.float32([0.6]),
    )
    model.graph.node.reverse()
    return model


def matting():
    """As Robust Video Matting: a scale that is an input, and four states that start as 1x1x1x1."""
    stages = "".join(
        f"""past{k} = Expand(r{k}i, sizes)
        both{k} = Concat <axis = 1> (r{k - 1}o, past{k})
        mixed{k} = Conv <pads = [1, 1, 1, 1]> (both{k}, w2)
        r{k}o = Tanh(mixed{k})
        """
        for k in range(1, 5)
    )
    given, made = (", ".join(f"float[n, c, h, w] r{k}{end}" for k in range(1, 5)) for end in "io")
    text = f"""g (float[n, 3, h, w] src, {given}, float[1] downsample_ratio)
        => (float[n, 3, h, w] fgr, float[n, 1, h, w] pha, {made}) {{
        scales = Concat <axis = 0> (ones, downsample_ratio, downsample_ratio)
        small = Resize <mode = "linear"> (src, , scales)
        r0o = Conv <pads = [1, 1, 1, 1]> (small, w1)
        sizes = Shape(r0o)
        {stages}
        whole = Shape(src)
        wanted = Add(whole, alpha)
        large = Resize <mode = "linear"> (r4o, , , wanted)
        unit = Sigmoid(large)
        fgr, pha = Split <axis = 1> (unit, parts)
    }}"""
    weights = _weights(w1=(4, 3, 3, 3), w2=(4, 8, 3, 3))
    integers = _integers(alpha=[0, 1, 0, 0], parts=[3, 1])
    return parse(text, **weights, **integers, ones=np.float32([1, 1]))


def expander():
    """As an early PyTorch export of `x / x.norm(dim=1).expand_as(x)`, with a dead node."""
    text = """g (float[batch, 3, height, width] image) => (float[batch, 8, rows, columns] unit) {
        features = Conv(image, w)
        norm = ReduceL2 <axes = [1]> (features)
        sizes = Shape(features)
        spread = Expand(norm, sizes)
        unit = Div(features, spread)
        idle = Softmax(features)
    }"""
    return parse(text, 8, **_weights(w=(8, 3, 3, 3)))
