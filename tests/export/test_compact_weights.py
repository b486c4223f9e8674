"""Weights that ship at the model's size, and are packed at start-up."""

import itertools

import numpy as np
import pytest
from layers import Layers
from random_networks import QuantizedNetwork, separable
from text_models import floats, parse
from toolchains import STRICT, assert_runs_right, needs, output_of

import onnxcc
from onnxcc.targets import TARGETS
from onnxcc.tools.export.compact import CompactChooser
from onnxcc.tools.export.compact.encodings import encode
from onnxcc.tools.export.compact.loop_nests import fold

SHAPES = {"dense": (44, 36, 3, 3), "spread": (44, 1, 3, 3), "mixed": (70, 44, 1, 1)}
PACKER = """#include <stdio.h>
#include "model.h"
MODEL_ALIGNED static char weights[MODEL_WEIGHT_BYTES];
int main(void) {
    if (model_pack_weights(model_compact_weights, weights + 1) != MODEL_BAD_CONTEXT) return 1;
    if (model_pack_weights(model_compact_weights, weights)) return 1;
    return fwrite(weights, sizeof weights, 1, fopen("packed.bin", "wb")) != 1;
}"""


def network(stored="float32"):
    """Float32 layers, with a scale to fold, whose weights the file holds in some type."""
    arrays, nodes = {"gain": floats(70, 1, 1)}, []
    for name, shape in SHAPES.items():
        weights = floats(*shape) / 8
        if stored == "int8":
            steps = np.abs(weights).max((1, 2, 3)) / 100
            arrays[f"{name}_steps"], weights = steps, np.rint(weights / steps[:, None, None, None])
            nodes.append(f"{name} = DequantizeLinear<axis = 0>({name}_stored, {name}_steps)")
        else:
            nodes.append(f"{name} = Cast<to = 1>({name}_stored)")
        arrays[f"{name}_stored"] = weights.astype(stored)
    return parse(
        f"""g (float[1, 36, 24, 24] x) => (float[1, 70, 24, 24] y) {{
            {" ".join(nodes)}
            a = Conv<pads = [1, 1, 1, 1]>(x, dense)
            b = Conv<pads = [1, 1, 1, 1], group = 44>(a, spread)
            c = Conv(b, mixed)
            y = Mul(c, gain)
        }}""",
        **arrays,
    )


@needs("make", "gcc")
@pytest.mark.parametrize("stored", ["float32", "float16", "int8"])
def test_weights_ship_at_the_size_of_the_file(stored, tmp_path):
    model = network(stored)
    project = onnxcc.export(model, tmp_path, compact_weights=True, check=False)
    assert "winograd" in (tmp_path / "model_pack.c").read_text()
    assert project.compact_bytes == (tmp_path / "model_weights.bin").stat().st_size
    assert project.compact_bytes < model.ByteSize() + 3000 < project.weight_bytes / 2
    project.make("CC=gcc", f"{STRICT} -O0 -fsanitize=address,undefined -fno-sanitize-recover=all")
    assert_runs_right(project, model, {"x": floats(1, 36, 24, 24) / 4})


def packed_both_ways(model, folder, monkeypatch, **options):
    """The words that the compiler packs, those that start-up does, and the bytes that ship."""
    monkeypatch.setattr("onnxcc.tools.export.c_project.code_bytes", lambda generated: 0)
    monkeypatch.setattr("onnxcc.compiler.passes.Cheapest", CompactChooser)
    onnxcc.export(model, folder / "ahead", check=False, **options)
    late = onnxcc.export(model, folder / "late", check=False, compact_weights=True, **options)
    (late.folder / "main.c").write_text(PACKER)
    output_of("gcc", "main.c", "model_pack.c", "model_weights.c", "-lm", cwd=late.folder)
    output_of("./a.out", cwd=late.folder)
    files = folder / "ahead/model_weights.bin", late.folder / "packed.bin"
    return *(np.fromfile(file, np.uint32) for file in files), late.compact_bytes


@needs("gcc")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("quantized", [False, True])
def test_start_up_packs_what_the_compiler_would(target, quantized, tmp_path, monkeypatch):
    model = separable(QuantizedNetwork([1, 30, 8, 8]), blocks=1) if quantized else network()
    ahead, late, shipped = packed_both_ways(model, tmp_path, monkeypatch, target=target)
    differs = ahead != late  # where taps are added in another order
    ahead, late = (words[differs].view(np.float32) for words in (ahead, late))
    np.testing.assert_allclose(late, ahead, atol=1e-5, equal_nan=False)
    assert not differs.any() if quantized else shipped < model.ByteSize() + 3000


@needs("gcc")
def test_start_up_packs_for_float16_arithmetic(tmp_path, monkeypatch):
    model, options = network("float16"), {"target": "cortex-a76", "precision": "half"}
    ahead, late, shipped = packed_both_ways(model, tmp_path, monkeypatch, **options)
    assert "winograd 4x4 float16" in (tmp_path / "late/model_pack.c").read_text()
    assert shipped < 1.4 * model.ByteSize() < ahead.nbytes / 2
    assert (ahead != late).mean() < 0.01
    ahead, late = (words[ahead != late].view(np.float16) for words in (ahead, late))
    np.testing.assert_allclose(late, ahead, rtol=2**-10, atol=1e-5, equal_nan=False)


@needs("gcc")
def test_start_up_packs_for_maps_in_float16(tmp_path, monkeypatch):
    net = Layers()
    x = net.input(net.normal(1, 3, 32, 32))
    for filters, channels, kernel in [(32, 3, 3), (96, 32, 1), (96, 1, 3), (40, 96, 1)]:
        weights = net.normal(filters, channels, kernel, kernel) / 8
        x = net.node("Conv", x, weights, net.normal(filters), group=filters if channels == 1 else 1)
        x = net.node("Clip", x, np.float32(0), np.float32(6))
    net.output(x)
    model, options = net.model(), {"target": "cortex-a76", "precision": "half"}
    assert {"stem float16", "depthwise float16"} < net.kernels(**options)
    ahead, late, shipped = packed_both_ways(model, tmp_path, monkeypatch, **options)
    assert (ahead == late).all()
    assert shipped < model.ByteSize()


@needs("make", "gcc")
def test_weights_can_be_rounded_to_float16_on_the_way(tmp_path):
    model = network()
    for node in model.graph.node[:3]:  # the layers read their weights directly
        next(t for t in model.graph.initializer if t.name == node.input[0]).name = node.output[0]
    del model.graph.node[:3]
    project = onnxcc.export(model, tmp_path, compact_weights=True, compress_to_fp16=True)
    assert project.compact_bytes < 0.55 * model.ByteSize()
    assert project.make("CC=gcc", f"{STRICT} -O0", "check").endswith("passed\n")


@needs("make", "gcc")
def test_a_table_that_was_quantized_by_rows_stays_small(tmp_path):
    table = np.random.default_rng(0).integers(0, 256, (300, 40), np.uint8)
    model = parse(
        """g (int64[7] ids) => (float[7, 40] y) {
            real = DequantizeLinear<axis = 0>(table, steps, zeros)
            y = Gather(real, ids)
        }""",
        table=table,
        steps=np.abs(floats(300)) + 0.1,
        zeros=table[:, 0].copy(),
    )
    project = onnxcc.export(model, tmp_path, compact_weights=True, check=False)
    assert project.compact_bytes < 1.3 * table.nbytes
    project.make("CC=gcc", STRICT)
    assert_runs_right(project, model, {"ids": np.arange(0, 300, 43)})


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e-30, 1 / 3])
def test_no_weight_is_changed_to_fit(odd):
    values = np.arange(60, dtype=np.float32).reshape(1, 20, 3)
    values[0, -1, -1] = odd
    np.testing.assert_array_equal(encode(values, [np.float32([1])]).stored, values)


@pytest.mark.parametrize("seed", range(20))
def test_loops_visit_the_pairs_that_they_were_folded_from(seed):
    generator = np.random.default_rng(seed)
    shape = generator.integers(1, 6, 5)
    keys = np.arange(shape.prod()).reshape(shape).transpose(generator.permutation(5)).ravel()
    kept = generator.random(len(keys)) >= 0.1 * (seed % 2)
    targets, keys = np.flatnonzero(kept), keys[kept]
    nests = fold(targets, keys)
    visited = [
        (
            np.array(nest[:2]) + sum(k * np.array(loop[1:]) for k, loop in zip(at, nest.loops))
        ).tolist()
        for nest in nests
        for at in itertools.product(*(range(loop.turns) for loop in nest.loops))
    ]
    assert sorted(visited) == np.column_stack([targets, keys]).tolist()
    assert seed % 2 or len(nests) <= len(shape)
