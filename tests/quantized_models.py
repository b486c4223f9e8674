"""Small float models for the quantizer's tests, and onnxruntime's judgement of the results."""

import numpy as np
import onnx
from text_models import floats, parse, run

SHAPE = (1, 4, 12, 12)


def batches(count=6, shape=SHAPE, seed=100):
    return [{"x": floats(*shape, seed=seed + number)} for number in range(count)]


def snr(noisy, exact):
    return 10 * np.log10(np.square(exact, dtype=float).sum() / np.square(noisy - exact).sum())


def measured(model, path, feed=None):
    feed = feed or batches(1, seed=7)[0]
    onnx.checker.check_model(path, full_check=True)
    return np.min([*map(snr, run(onnx.load(path), **feed), run(model, **feed))])  # keeps a NaN


def kinds(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def chain(activation="r = Relu(a)", spread=1.0, opset=13):
    """Two layers, between which the channels' sizes differ by up to `spread`."""
    sizes = np.geomspace(1, 1 / spread, 16, dtype=np.float32)
    return parse(
        f"""g (float[n, 4, h, w] x) => (float[n, 8, h, w] y) {{
            [first] a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
            {activation}
            [second] y = Conv(r, w2)
        }}""",
        opset,
        w1=floats(16, 4, 3, 3) * sizes[:, None, None, None],
        b1=floats(16, seed=1) * sizes,
        w2=floats(8, 16, 1, 1, seed=2) / sizes[:, None, None],
    )


def branches():
    """Split, a residual, a depthwise layer, MaxPool, Resize, Concat and a classifier."""
    return parse(
        """g (float[n, 4, 12, 12] x) => (float[n, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1)
            gate = Sigmoid(a)
            silu = Mul(a, gate)
            left, right = Split<axis = 1>(silu)
            d = Conv<group = 8, auto_pad = "SAME_UPPER">(right, w2)
            sum = Add(d, right)
            small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(left)
            large = Resize(small, , twice)
            joined = Concat<axis = 1>(left, sum, large)
            c = Conv<strides = [2, 2], dilations = [2, 2]>(joined, w3)
            r = Relu(c)
            up = ConvTranspose<strides = [2, 2], group = 2>(r, w4, b4)
            mean = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(up)
            flat = Flatten(mean)
            logits = Gemm<alpha = 0.01, beta = 2.0>(flat, w5, b5)
            y = Softmax(logits)
        }""",
        w1=floats(16, 4, 3, 3) * np.geomspace(0.4, 0.02, 16, dtype="f")[:, None, None, None],
        w2=floats(8, 1, 3, 3, seed=1),
        w3=floats(8, 24, 3, 3, seed=2) / 8,
        w4=floats(8, 4, 2, 2, seed=3),
        b4=floats(8, seed=4),
        w5=floats(128, 5, seed=5),
        b5=floats(5, seed=6) / 4,
        twice=np.float32([1, 1, 2, 2]),
    )
