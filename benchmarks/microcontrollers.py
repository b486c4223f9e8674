"""Count the instructions of one int8 run on Cortex-M cores, and print a Markdown table.

    python benchmarks/microcontrollers.py [--targets cortex-m4 ...] [--library] [MODEL...]

Without models, it takes the four networks of MLPerf Tiny, with seeded weights. Models that are
given must be quantized already. Each is built by arm-none-eabi-gcc, or with `--library` by the
Clang that comes with onnxcc, and runs its self-test in QEMU. There the clock advances by the
instruction, so that the core's own timer counts them, to within about 50.
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from table import print_row

import onnxcc
from onnxcc.runtime.processes import run_program
from onnxcc.targets import TARGETS

# The linker puts this around the model's run. A loop of a known length gives the timer's rate.
COUNTER = r"""
#include <stdint.h>
#include <stdio.h>

static volatile uint32_t *const timer = (uint32_t *)0xe000e010; /* SysTick, which counts down */

static uint32_t ticks_since(uint32_t start) { return (start - timer[2]) & 0xffffff; }

int __real_net_run(void *, void *, void *, void *, void *);
int __wrap_net_run(void *plan, void *context, void *inputs, void *outputs, void *fault) {
    timer[1] = 0xffffff;
    timer[0] = 5;
    uint32_t trips = 5000000, start = timer[2];
    __asm__ volatile(".syntax unified\n1: subs %0, #1\nbne 1b" : "+l"(trips) : : "cc");
    const uint32_t known = ticks_since(start);
    start = timer[2];
    const int status = __real_net_run(plan, context, inputs, outputs, fault);
    const uint64_t ticks = ticks_since(start);
    printf("instructions %lu\n", (unsigned long)(ticks * 10000000 / known));
    return status;
}
"""


class Network:
    """Layers in ONNX's text form. A map is its name and its number of channels."""

    def __init__(self, *shape):
        self.shape, self.lines, self.weights = shape, [], []
        self.random, self.input = np.random.default_rng(1), ("x", shape[1])

    def apply(self, op, channels, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}", channels

    def layer(self, op, x, *shape, relu=True):
        kernel = self.random.standard_normal(shape) * np.sqrt(2 * shape[0] / np.prod(shape))
        for values in (kernel, self.random.standard_normal(shape[0]) / 20):
            name = f"w{len(self.weights)}"
            self.weights.append(onnx.numpy_helper.from_array(values.astype("f"), name))
        y = self.apply(op, shape[0], x[0], *(each.name for each in self.weights[-2:]))
        return self.apply("Relu", y[1], y[0]) if relu else y

    def conv(self, x, filters, kernel, stride=1, group=1, relu=True, pads=None):
        pads = pads or [length // 2 for length in kernel * 2]
        op = f"Conv<strides = {[stride] * 2}, pads = {pads}, group = {group}>"
        return self.layer(op, x, filters, x[1] // group, *kernel, relu=relu)

    def separable(self, x, filters, stride=1):
        return self.conv(self.conv(x, x[1], (3, 3), stride, group=x[1]), filters, (1, 1))

    def dense(self, x, width, relu=True):
        return self.layer("Gemm<transB = 1>", x, width, x[1], relu=relu)

    def head(self, x, classes):
        pooled = self.apply("GlobalAveragePool", x[1], x[0])
        return self.dense(self.apply("Flatten", x[1], pooled[0]), classes, relu=False)

    def quantized(self, y, path):
        ports = f"(float{list(self.shape)} x) => (float[1, {y[1]}] {y[0]})"
        header = '<ir_version: 9, opset_import: ["": 19]>'
        model = onnx.parser.parse_model(f"{header} net {ports} {{ {' '.join(self.lines)} }}")
        model.graph.initializer.extend(self.weights)
        sample = {"x": self.random.standard_normal(self.shape).astype("f")}
        onnxcc.quantize(model, path, sample, all_integer=True, integer_io=True)
        return path


def mlperf_tiny(folder):
    net = Network(1, 1, 49, 10)
    x = net.conv(net.input, 64, (10, 4), stride=2, pads=[5, 1, 5, 1])
    for _ in range(4):
        x = net.separable(x, 64)
    yield net.quantized(net.head(x, 12), folder / "keywords.onnx")

    net = Network(1, 3, 96, 96)
    x = net.separable(net.conv(net.input, 8, (3, 3), stride=2), 16)
    for filters, repeats in ((32, 1), (64, 1), (128, 5), (256, 1)):
        for stride in (2, *[1] * repeats):
            x = net.separable(x, filters, stride)
    yield net.quantized(net.head(x, 2), folder / "wake_words.onnx")

    net = Network(1, 3, 32, 32)
    x = net.conv(net.input, 16, (3, 3))
    for filters in (16, 32, 64):
        stride = filters // x[1]
        branch = net.conv(net.conv(x, filters, (3, 3), stride), filters, (3, 3), relu=False)
        shortcut = x if stride == 1 else net.conv(x, filters, (1, 1), stride, relu=False)
        x = net.apply("Relu", filters, net.apply("Add", filters, shortcut[0], branch[0])[0])
    yield net.quantized(net.head(x, 10), folder / "resnet8.onnx")

    net = Network(1, 640)
    x = net.input
    for width in (128, 128, 128, 128, 8, 128, 128, 128, 128):
        x = net.dense(x, width)
    yield net.quantized(net.dense(x, 640, relu=False), folder / "autoencoder.onnx")


def measure(model, target, library, folder):
    """Instructions, bytes of code, and bytes of arena."""
    project = onnxcc.export(model, folder, name="net", target=target, library=library)
    (folder / "counter.c").write_text(COUNTER)
    board = TARGETS[target].isa.board.name
    runner = f"qemu-system-arm -M {board} -icount 0 -display none -semihosting -kernel"
    keep = ["--old-file=libnet.a"] * library
    settings = ("LDFLAGS=-Wl,--wrap=net_run", "LDLIBS=counter.c", f"RUNNER={runner}")
    printed = project.make(*keep, *settings, "check")
    sizes = run_program(["arm-none-eabi-size", folder / "libnet.a"]).stdout
    code = re.search(r"^\s*(\d+).*\snet\.o", sizes, re.MULTILINE)[1]
    return int(re.search(r"instructions (\d+)", printed)[1]), int(code), project.max_arena_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--targets", nargs="+", default=["cortex-m0", "cortex-m4", "cortex-m55"])
    parser.add_argument("--library", action="store_true")
    args = parser.parse_args()
    print_row("Network", "Target", "Instructions", "Code", "Arena")
    print("|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        for k, model in enumerate(args.models or mlperf_tiny(Path(temporary))):
            for target in args.targets:
                figures = measure(model, target, args.library, Path(temporary, f"{k}-{target}"))
                print_row(model.stem, target, *(f"{figure:,}" for figure in figures))


if __name__ == "__main__":
    main()
