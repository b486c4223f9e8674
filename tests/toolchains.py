"""What the tests of exported projects share: the outside programs, and models that use much."""

import shutil
import subprocess

import numpy as np
import pytest
from text_models import floats, parse, run

from onnxcc.targets import TARGETS

STRICT = "CFLAGS=-Wall -Wextra -Werror"
CORTEX = ("make", "arm-none-eabi-gcc", "qemu-system-arm")


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def output_of(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_on_board(project, feed):
    """What a bare project's example gives in QEMU, where it reaches its files by semihosting."""
    files = [f"{k}.npy" for k in range(len(project.inputs))]
    for file, port in zip(files, project.inputs):
        np.save(project.folder / file, feed[port.name])
    board = TARGETS[project.target].isa.board.name
    emulator = ("qemu-system-arm", "-M", board, "-display", "none", "-semihosting")
    arguments = ("-kernel", "example", "-append", " ".join([".", *files]))
    printed = output_of(*emulator, *arguments, cwd=project.folder)
    assert printed == f"arena_bytes {project.max_arena_bytes}\n"
    outputs = enumerate(project.outputs)
    return {port.name: np.load(project.folder / f"output_{k}.npy") for k, port in outputs}


def assert_runs_right(project, model, feed, runner=()):
    for got, expected in zip(project.run(feed, runner).values(), run(model, **feed), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


def classifier(shape="n, 3, h, w"):
    """Each kind of kernel, with channels that fill no whole vector."""
    return parse(
        f"""g (float[{shape}] x) => (float[?, 5] y, float[?, 5] rounded) {{
            first = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem)
            active = Relu(first)
            spread = Conv<pads = [1, 1, 1, 1], group = 20>(active, depthwise)
            mixed = Conv(spread, pointwise)
            gate = Sigmoid(mixed)
            gated = Mul(mixed, gate)
            last = Conv<pads = [1, 1, 1, 1]>(gated, dense)
            pooled = GlobalAveragePool(last)
            flat = Flatten(pooled)
            logits = MatMul(flat, head)
            y = Softmax(logits)
            rounded = Round(logits)
        }}""",
        stem=floats(20, 3, 3, 3) / 5,
        depthwise=floats(20, 1, 3, 3) / 3,
        pointwise=floats(18, 20, 1, 1) / 4,
        dense=floats(24, 18, 3, 3) / 12,
        head=floats(24, 5),
    )


def detector():
    """Several inputs, a data-dependent count, a branch, a loop and a state to feed back."""
    return parse(
        """g (float[1, n, 4] boxes, float[1, 1, n] scores, float[2] state)
                => (int64[?, 3] kept, float[2] next) {
            kept = NonMaxSuppression(boxes, scores, most, overlap, least)
            size = Shape(kept)
            count = Gather(size, zero)
            any = Greater(count, zero)
            next = If(any) <
                then_branch = some () => (float[2] grown) {
                    grown = Loop(count, , state) <body = step (int64 i, bool go, float[2] old)
                            => (bool again, float[2] new) {
                        again = Identity(go)
                        new = Add(old, least)
                    }>
                },
                else_branch = none () => (float[2] flipped) { flipped = Neg(state) }>
        }""",
        most=np.int64(1000),
        overlap=np.float32(0.5),
        least=np.float32(0.25),
        zero=np.int64(0),
    )


def detections(boxes, above):
    """Boxes that do not overlap, of which some score above the detector's threshold."""
    corners = np.arange(boxes, dtype=np.float32)[None, :, None] * 2 + np.float32([0, 0, 1, 1])
    scores = np.linspace(0.9, 0.5, boxes, dtype=np.float32) * (np.arange(boxes) < above)
    return {"boxes": corners, "scores": scores[None, None], "state": floats(2)}
