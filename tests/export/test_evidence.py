"""What a reviewer gets: where an export comes from, what computes each node, and clean C."""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from importlib import metadata

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from random_networks import QuantizedNetwork, separable
from text_models import floats, parse
from toolchains import CORTEX, classifier, detections, detector, needs, output_of

import onnxcc
from onnxcc.compiler.codegen.wrapping import wrapped

C99 = "-std=c99 -Wall -Wextra -pedantic -Werror"


def quantized():
    return separable(QuantizedNetwork([1, 3, 24, 8]), blocks=1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_recorded_options_make_the_same_bytes_again(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        onnx.save(classifier(), tmp_path / folder / "net.onnx")
    settings = {"input": "x[1,3,8..32,16]", "target": "cortex-m4", "c_array": True}
    project = onnxcc.export(tmp_path / "a/net.onnx", tmp_path / "a/out", **settings)
    version, options, [(file, digest)] = project.provenance
    assert (version, file) == (metadata.version("onnxcc"), "net.onnx")
    assert digest == hashlib.sha256((tmp_path / "a/net.onnx").read_bytes()).hexdigest()
    command = [sys.executable, "-m", "onnxcc", "export", file, "-o", "out", *shlex.split(options)]
    output_of(*command, cwd=tmp_path / "b", env=os.environ | {"PYTHONHASHSEED": "7"})
    written = contents(project.folder)
    assert written == contents(tmp_path / "b/out")
    assert all(digest.encode() in written[name] for name in ("net.c", "net.h", "README.md"))


def node_rows(project):
    lines = (project.folder / "nodes.md").read_text().splitlines()
    rows = (line.replace("`", "").split(" | ") for line in lines if line.startswith("| `"))
    return {name[2:]: function for name, _, function, _ in rows}


def test_every_node_has_its_function_or_is_folded(tmp_path):
    model = parse(
        """g (float[1, 8, 6, 6] x) => (float[1, 864] y, float[1, 8, 1, 1] mean) {
            doubled = Add(w, w)
            conv = Conv(x, doubled)
            relu = Relu(conv)
            idle = Neg(x)
            joined = Concat<axis = 1>(x, relu, x)
            flat = Flatten(joined)
            y = Softsign(flat)
            pooled = GlobalAveragePool(relu)
            mean = Sqrt(pooled)
        }""",
        w=floats(8, 8, 1, 1),
    )
    project = onnxcc.export(model, tmp_path, target="scalar", check=False)
    rows, source = node_rows(project), (tmp_path / "model.c").read_text()
    assert list(rows) == [node.output[0] for node in model.graph.node]
    assert rows["doubled"] == "folded: constant"
    assert rows["idle"] == "folded: no output depends on it"
    assert rows["relu"] in rows["conv"]
    assert re.fullmatch(r"step\d+_conv", rows["relu"])
    assert re.fullmatch(r"step\d+_pooled", rows["mean"])
    assert rows["flat"] == rows["y"]
    assert all(f"void {name}(" in source for name in re.findall(r"step\w+", str(rows)))
    assert len(re.findall(r'Step \d+\. Concat "joined"', source)) >= 2  # both copies of x


def test_the_nodes_inside_branches_and_loops_are_listed(tmp_path):
    rows = node_rows(onnxcc.export(detector(), tmp_path, target="scalar", check=False))
    assert rows["next"].startswith("model_run")
    assert all(rows[name].startswith("step") for name in ("kept", "new", "flipped"))
    assert rows["size"].startswith("folded")
    assert "model_run" in rows["any"]  # it is the branch's condition


@needs("make", "gcc", "clang")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("make_model", [classifier, quantized, detector])
def test_scalar_code_is_c99_with_nothing_undefined(make_model, compiler, tmp_path):
    data = [detections(9, 4)] * (make_model is detector)
    project = onnxcc.export(make_model(), tmp_path, *data, target="scalar", c_array=True)
    assert not re.search("wrapv|aliasing", (tmp_path / "Makefile").read_text())
    texts = [path.read_text() for path in tmp_path.glob("*.[ch]")]
    assert max(len(line) for text in texts for line in text.splitlines()) <= 100
    assert not any("incbin" in text for text in texts)
    flags = f"CFLAGS={C99} -O1 -fsanitize=undefined -fsanitize-undefined-trap-on-error"
    assert project.make(f"CC={compiler}", flags, "all", "check").endswith("passed\n")


@needs("make", "clang")
def test_comparisons_with_one_outcome_are_not_written(tmp_path):
    nodes = ["Equal(x, x)", "Less(x, x)", "Less(x, low)", "LessOrEqual(x, high)", "Less(x, high)"]
    nodes += [
        "GreaterOrEqual(x, low)",
        "Min(x, low)",
        "Max(x, low)",
        "Min(high, x)",
        "Max(x, high)",
    ]
    kinds = ["bool"] * 6 + ["uint8"] * 4
    outputs = ", ".join(f"{kind}[3] y{k}" for k, kind in enumerate(kinds))
    body = " ".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    model = parse(
        f"g (uint8[3] x) => ({outputs}) {{ {body} }}", low=np.uint8(0), high=np.uint8(255)
    )
    project = onnxcc.export(model, tmp_path, target="scalar", check=False)
    project.make("CC=clang", f"CFLAGS={C99} -Wtype-limits")
    feed = {"x": np.uint8([0, 7, 255])}
    expected = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(list(project.run(feed).values()), expected)


STACK_METER = """#include <stdio.h>
#include "model.h"
static model_arena arena;
static %s x[3 * 24 * 8];
static float y[2][4096];
int main(void) {
    volatile char here;
    volatile char *const top = (volatile char *)(uintptr_t)&here, *const bottom = top - 12000;
    for (volatile char *p = bottom; p < top - 256; p++) *p = 0x5a;
    if (model_infer(&arena, x, %s)) return 1;
    volatile char *lowest = bottom;
    while (*lowest == 0x5a) lowest++;
    printf("%%d", (int)(top - lowest));
}"""


@needs(*CORTEX)
@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize("floating", [False, True])
def test_the_stack_stays_within_its_bound(floating, library, tmp_path):
    model = classifier("1, 3, 24, 8") if floating else quantized()
    project = onnxcc.export(model, tmp_path, target="cortex-m4", check=False, library=library)
    outputs = "y[0], y[1]" if floating else "y[0]"
    (tmp_path / "example.c").write_text(STACK_METER % ("float", outputs))
    project.make("CFLAGS=-w", "example", *["-o", "libmodel.a"] * library)
    emulator = ("qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting")
    used = int(output_of(*emulator, "-kernel", tmp_path / "example"))
    assert 256 < used <= project.stack_bytes < 6 * used
    report = onnxcc.inspect(model, target="cortex-m4")
    assert report.memory.stack == project.stack_bytes
    assert f"| {project.flash_bytes:,} |" in (tmp_path / "README.md").read_text()


@needs("cppcheck")
def test_every_misra_finding_is_a_listed_deviation(tmp_path):
    model = parse("g (int8[2, 8] x) => (int8[8, 2] y) { t = Transpose(x) y = Add(t, t) }")
    onnxcc.export(model, tmp_path, target="cortex-m4", check=False)
    text = (tmp_path / "misra.md").read_text()
    command = re.search("^cppcheck.*", text, re.MULTILINE)[0].split()
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = set(re.findall(r"\[(?:misra-c2012-)?([\w.]+)\]$", done.stderr, re.MULTILINE))
    assert found
    assert found <= set(re.findall(r"\d+\.\d+", " ".join(re.findall(r"\n\| ([^|]*)", text))))


@pytest.mark.parametrize("seed", range(3))
def test_wrapping_changes_only_white_space(seed):
    words = [
        "f(a, b)",
        "+",
        '"a, \\"b\\" \\303\\251 /* c */ %s"' % ("d " * 50),
        "x[i * (j + 1)]",
        "','",
    ]
    line = "    " + " ".join(np.random.default_rng(seed).choice(words, 30)) + ";"
    lines = wrapped(line).splitlines()
    assert max(map(len, lines)) <= 100
    assert " ".join(map(str.strip, lines)).replace('" "', "") == line.strip().replace('" "', "")
