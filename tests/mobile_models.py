"""Small networks of the make of those that phones and boards run, with seeded weights."""

import numpy as np
from text_models import floats, parse


def _weights(**shapes):
    made = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        made[name] = floats(*shape, seed=seed) * np.float32((2 / np.prod(shape[1:])) ** 0.5)
        made[f"{name}b"] = floats(shape[0], seed=seed + 100) / 10
    return made


def keyword_spotter():
    """As DS-CNN."""
    text = """g (float[1, 1, 25, 10] mfcc) => (float[1, 12] probabilities) {
        a = Conv <strides = [2, 2], pads = [4, 1, 5, 1]> (mfcc, w1, w1b)
        b = Relu(a)
        c = Conv <group = 16, pads = [1, 1, 1, 1]> (b, w2, w2b)
        d = Relu(c)
        e = Conv(d, w3, w3b)
        f = Relu(e)
        pooled = AveragePool <kernel_shape = [13, 5]> (f)
        flat = Flatten(pooled)
        logits = Gemm <transB = 1> (flat, w4, w4b)
        probabilities = Softmax(logits)
    }"""
    shapes = {"w1": (16, 1, 10, 4), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (12, 16)}
    return parse(text, **_weights(**shapes))


def mobilenet():
    """As MobileNetV2: a stem, an inverted residual and a head."""
    text = """g (float[1, 3, 32, 32] image) => (float[1, 10] logits) {
        stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, w1, w1b)
        wide = Conv(stem, w2, w2b)
        a = Clip(wide, zero, six)
        deep = Conv <group = 24, pads = [1, 1, 1, 1]> (a, w3, w3b)
        b = Clip(deep, zero, six)
        narrow = Conv(b, w4, w4b)
        sum = Add(stem, narrow)
        pooled = GlobalAveragePool(sum)
        flat = Flatten(pooled)
        logits = Gemm <transB = 1> (flat, w5, w5b)
    }"""
    shapes = {"w1": (8, 3, 3, 3), "w2": (24, 8, 1, 1), "w3": (24, 1, 3, 3), "w4": (8, 24, 1, 1)}
    weights = _weights(**shapes, w5=(10, 8))
    return parse(text, **weights, zero=np.float32(0), six=np.float32(6))


def detector():
    """As YOLOv8: SiLU, a split, pyramid pooling, an upsampled join and a distribution to decode."""
    text = """g (float[1, 3, 32, 32] images) => (float[1, 7, 256] output0) {
        stem = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (images, w1, w1b)
        gate = Sigmoid(stem)
        fine = Mul(stem, gate)
        left, right = Split <axis = 1> (fine)
        coarse = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (right, w2, w2b)
        peaks = MaxPool <kernel_shape = [5, 5], pads = [2, 2, 2, 2]> (coarse)
        up = Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric",
            nearest_mode = "floor"> (peaks, , twice)
        both = Concat <axis = 1> (left, up)
        head = Conv(both, w3, w3b)
        rows = Reshape(head, flat)
        bins, classes = Split <axis = 1> (rows, parts)
        sides = Reshape(bins, cube)
        turned = Transpose <perm = [0, 2, 1, 3]> (sides)
        shares = Softmax <axis = 1> (turned)
        means = Conv(shares, w4)
        boxes = Reshape(means, flat)
        scores = Sigmoid(classes)
        output0 = Concat <axis = 1> (boxes, scores)
    }"""
    weights = _weights(w1=(8, 3, 3, 3), w2=(8, 4, 3, 3), w3=(23, 12, 1, 1))
    shapes = {"flat": [1, -1, 256], "parts": [20, 3], "cube": [1, 4, 5, 256]}
    bins = np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    return parse(text, **weights, **shapes, w4=bins, twice=np.float32([1, 1, 2, 2]))
