"""A model's names stay text in the page, the diagram, the terminal and the C."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from browser import evaluate, needs_chromium
from text_models import floats, parse, run

import onnxcc
from onnxcc.base.errors import printable

HOSTILE = "</script><img src=x>\"'*/ [bold]x[/bold] {{7*7}} `a` #35; ??/\\\n\x1b[2J é%s"
INPUT, MIDDLE, OUTPUT, NODE = (f"{role}{HOSTILE}" for role in ("in", "mid", "out", "node"))
X = floats(5, 4)


@pytest.fixture
def model(tmp_path):
    model = parse(
        "g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, w)  y = MatMul(a, w) }",
        w=floats(4, 4),
    )
    graph = model.graph
    graph.name = graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    graph.input[0].name = graph.node[0].input[0] = INPUT
    graph.node[0].output[0] = graph.node[1].input[0] = MIDDLE
    graph.output[0].name = graph.node[1].output[0] = OUTPUT
    graph.node[0].name = NODE
    onnx.save(model, path := tmp_path / "a <b> 'c'.onnx")
    return path


@needs_chromium
def test_page(model, tmp_path):
    onnxcc.inspect(model, html=tmp_path / "page.html")
    seen = evaluate(
        tmp_path / "page.html",
        """
        type("node<");
        return [all("img").length, all("script").length, one("h1").textContent,
                one("#selected b").textContent, one("main th").textContent,
                one("#schedule .current").cells[1].textContent];
        """,
    )
    names = [f"MatMul {NODE}", INPUT, NODE]
    assert seen == [0, 3, str(model), *map(printable, names)]


def test_diagram(model, tmp_path):
    onnxcc.inspect(model, mermaid=tmp_path / "graph.mmd")
    text = (tmp_path / "graph.mmd").read_text("utf-8")
    labels = [label.split("<br>") for label in re.findall(r'^  n\d\(?\["(.*)"\]', text, re.M)]
    assert not re.search("[<>\"'`*{}\\\\%]", "".join(map("".join, labels)))
    names = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label[1]) for label in labels]
    assert names == list(map(printable, [INPUT, NODE, OUTPUT, OUTPUT]))
    assert re.findall(r"n(\d) --> n(\d)", text) == [("0", "1"), ("1", "2"), ("2", "3")]


def test_terminal(model, command):
    np.save("wide.npy", floats(5, 3))
    for text, name in [
        (command("inspect", model, "--tensors", "--schedule").out, MIDDLE),
        (command("inspect", model, "--why", MIDDLE).out, INPUT),
        (command("run", model, "--dump", MIDDLE).out, MIDDLE),
        (command("verify", model).out, OUTPUT),
        (command("run", model, "wide.npy", status=1).err, INPUT),
    ]:
        assert printable(name) in text and "\x1b" not in text
    assert list(json.loads(command("inspect", model, "--json").out)["tensors"]) == [MIDDLE, OUTPUT]


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and cc")
def test_c(model, tmp_path):
    project = onnxcc.export(model, tmp_path / "project")
    project.make("CFLAGS=-std=c11 -Wall -Wextra -Werror")
    (expected,) = run(onnx.load(model), **{INPUT: X})
    np.testing.assert_allclose(project.run({INPUT: X})[OUTPUT], expected, atol=1e-5)
