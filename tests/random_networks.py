"""Seeded convolutional networks with residuals, splits, pools and odd sizes."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline


class Network:
    """Builds a graph on one input of [batch, channels, height, width]. Sizes may be names."""

    def __init__(self, shape, seed=0):
        self.random = np.random.default_rng(seed)
        self.shape, self.nodes, self.weights = shape, [], []
        self.channels = {"x": shape[1]}

    def start(self):
        return "x"

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, values, dtype=np.int64):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def normal(self, *shape):
        values = self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        return self.constant(values, np.float32)

    def node(self, op, *inputs, channels=None, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.channels[name] = channels or self.channels[inputs[0]]
        return name

    def conv(self, x, filters, kernel=1, stride=1, dilation=1, groups=1, pads=None):
        weights = self.normal(filters, self.channels[x] // groups, kernel, kernel)
        pads = pads or [dilation * (kernel // 2)] * 4
        return self.node(
            "Conv",
            *(x, weights, self.normal(filters)),
            channels=filters,
            strides=[stride] * 2,
            dilations=[dilation] * 2,
            group=groups,
            **({"auto_pad": pads} if isinstance(pads, str) else {"pads": pads}),
        )

    def depthwise(self, x, kernel=3, **geometry):
        return self.conv(x, self.channels[x], kernel, groups=self.channels[x], **geometry)

    def sliced(self, x, axis, start, end, step=1):
        bounds = map(self.constant, ([start], [end], [axis], [step]))
        return self.node("Slice", x, *bounds, channels=end - start if axis == 1 else None)

    def joined(self, *parts):
        return self.node("Concat", *parts, axis=1, channels=sum(map(self.channels.get, parts)))

    def same_size(self, x):
        """A layer that keeps the shape."""
        kernel, channels = self.pick(1, 3, 3, 5), self.channels[x]
        window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4}
        return self.pick(
            lambda: self.node("Tanh", self.conv(x, channels, kernel, dilation=self.pick(1, 2))),
            lambda: self.node("Relu", self.depthwise(x, kernel)),
            lambda: self.node("MaxPool", x, **window),
            lambda: self.node("AveragePool", x, count_include_pad=self.pick(0, 1), **window),
            lambda: self.node("Softmax", x, axis=self.pick(1, 1, 2, 3)),
            lambda: self.node("Mul", x, self.node("Sigmoid", x)),
        )()

    def split_block(self, x):
        half = self.pick(3, 8, 12)
        both = self.conv(x, 2 * half)
        parts = [self.sliced(both, 1, 0, half), self.sliced(both, 1, half, 2 * half)]
        for _ in range(self.pick(1, 2)):
            parts.append(self.node("Add", parts[-1], self.same_size(parts[-1])))
        return self.conv(self.joined(*parts), self.pick(5, 16))

    def resized(self, x):
        """A layer that changes the height, and leaves at least one row."""
        pads = [self.pick(1, 2, 4) for _ in range(4)]
        window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        scales = self.constant([1, 1, self.pick(2, 3, 1.5), 1], np.float32)
        borders = self.constant([0, 0, 2, 1, 0, 0, 3, 0])
        channels = self.channels[x]
        return self.pick(
            lambda: self.conv(x, self.pick(4, 9, 24), self.pick(1, 2, 3), 2, pads=pads),
            lambda: self.conv(x, 16, 3, 2, pads=self.pick("SAME_UPPER", "SAME_LOWER")),
            lambda: self.depthwise(x, stride=self.pick(2, 3)),
            lambda: self.node(self.pick("MaxPool", "AveragePool"), x, **window),
            lambda: self.node("Resize", x, "", scales, mode=self.pick("nearest", "linear")),
            lambda: self.node("Pad", x, borders, mode=self.pick("constant", "edge")),
            lambda: self.sliced(self.node("Pad", x, borders), 2, 3, 999, self.pick(1, 2)),
            lambda: self.node("Concat", x, self.same_size(x), axis=2),
            lambda: self.node("Transpose", x, perm=[0, 1, 3, 2]),
            lambda: self.node(
                "ConvTranspose", x, self.normal(channels, 6, 2, 2), strides=[2, 2], channels=6
            ),
        )()

    def block(self, x):
        return self.pick(
            self.same_size,
            self.resized,
            self.resized,
            self.split_block,
            lambda x: self.node("Add", x, self.same_size(self.same_size(x))),
            lambda x: self.node("Mul", x, self.node("GlobalAveragePool", self.same_size(x))),
            lambda x: self.conv(self.depthwise(self.conv(x, self.pick(20, 48))), self.pick(3, 8)),
        )(x)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.weights,
        )
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


class QuantizedNetwork(Network):
    """In QDQ form. The scales are powers of two, so that no order of adding rounds differently."""

    STEP = 2**-5

    def normal(self, *shape):
        if len(shape) == 1:
            return self.constant(self.random.integers(-16, 16, shape) * self.STEP, np.float32)
        steps = self.constant(self.random.integers(-127, 128, shape), np.int8)
        scale = 2 ** -np.round(6 + np.log2(np.prod(shape[1:])) / 2)
        return super().node("DequantizeLinear", steps, self.constant(scale, "f"), channels=1)

    def node(self, op, *inputs, **attributes):
        result = super().node(op, *inputs, **attributes)
        grid = self.constant(self.STEP, "f"), self.constant(120, np.uint8)
        return super().node(
            "DequantizeLinear", super().node("QuantizeLinear", result, *grid), *grid
        )

    def start(self):
        return self.node("Identity", "x")


def separable(network, blocks=3):
    x = network.conv(network.start(), 32, 3)
    for _ in range(blocks):
        x = network.node("Relu", network.conv(network.depthwise(x), 32))
    return network.model(network.node("GlobalAveragePool", x))


def random_network(seed, shape, blocks=5, kind=Network) -> onnx.ModelProto:
    network = kind(shape, seed)
    chain = [network.conv(network.start(), network.pick(8, 16), network.pick(1, 3))]
    for _ in range(blocks):
        chain.append(network.block(chain[-1]))
    last = network.pick(
        lambda x: x,
        lambda x: network.node("GlobalAveragePool", x),
        lambda x: network.node("GlobalMaxPool", x),
    )(chain[-1])
    return network.model(last, *[network.pick(*chain[:-1])] * network.pick(0, 0, 1))


def scheduled(model, optimize, target="x86-64-avx2"):
    options = Options(optimize=optimize, target=target)
    facts = pipeline.trace(pipeline.prepare(sources.resolve(model), options), options)
    return pipeline.schedule(facts, options)
