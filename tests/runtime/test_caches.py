"""Key-value caches that are updated in place give what copying them gives."""

import subprocess

import numpy as np
import onnx
import pytest

import onnxcc

HEADER = '<ir_version: 11, opset_import: ["" : 24, "com.microsoft" : 1]>'
DECODER = """
decoder (float[b, new, 128] x, float[b, 2, past, 16] k, float[b, 2, past, 16] v, int32[b] last,
         int32 total) => (float[b, new, 64] y, float[b, 2, all, 16] k2, float[b, 2, all, 16] v2%s) {
    y, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
        x, "", "", k, v, last, total)
    %s
}"""
RING = """
ring (float[1, 4, 2] cache, float[1, 1, 2] row, int64[1] at) => (float[1, 4, 2] updated) {
    updated = TensorScatter <mode = "circular"> (cache, row, at)
}"""
LINKS = {"k": "k2", "v": "v2"}


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


@pytest.fixture(scope="module")
def decoder():
    return onnxcc.compile(parsed(DECODER % ("", "")))


def tokens(count, total):
    """Two samples, of which the second had a prompt that was shorter by one."""
    x = np.random.default_rng(total).standard_normal((2, count, 128)).astype(np.float32)
    return {"x": x, "last": np.int32([total - 1, total - 2]), "total": np.array(total, np.int32)}


def compare(model, counts):
    """Yield the stream after each run, with the state that it should have."""
    state = dict.fromkeys(LINKS, np.zeros((2, 2, 0, 16), np.float32))
    stream = model.with_state(LINKS, state)
    for count, total in zip(counts, np.cumsum(counts)):
        expected = model.run(tokens(count, total) | state)
        state = {name: expected.pop(output) for name, output in LINKS.items()}
        np.testing.assert_equal(stream.run(tokens(count, total)), expected)
        yield stream, state


def test_a_stream_copies_its_cache_only_when_that_is_full(decoder):
    buffers = {}
    for stream, state in compare(decoder, [5, *[1] * 70]):
        np.testing.assert_equal(stream._state, state)
        if (buffer := stream._state["k"].base) is not None:
            buffers[id(buffer)] = buffer
    assert [buffer.shape[2] for buffer in buffers.values()] == [64, 130]


def test_a_state_that_was_read_stays_as_it_was(decoder):
    seen = [(stream.state, state) for stream, state in compare(decoder, [3, 1, 1, 1])]
    for actual, expected in seen:
        np.testing.assert_equal(actual, expected)


def test_a_gap_in_the_cache_is_still_refused(decoder):
    *_, (stream, state) = compare(decoder, [3, 1])
    with pytest.raises(onnxcc.InputError, match="index 6 for an axis of size 5"):
        stream.run(tokens(1, 7))
    np.testing.assert_equal(stream.state, state)


def test_a_model_that_asks_for_the_length_sees_no_spare_rows():
    model = onnxcc.compile(parsed(DECODER % (", int64[4] shape", "shape = Shape(k)")))
    assert [cache.spare for cache in model.manifest.caches] == [False, True]
    assert len(list(compare(model, [3, 1, 1]))) == 3


def test_a_ring_buffer_is_one_array_in_python():
    stream = onnxcc.compile(parsed(RING)).with_state({"cache": "updated"})
    bases = []
    for at in range(6):
        stream.run({"row": np.full((1, 1, 2), at, np.float32), "at": [at]})
        bases.append(stream._state["cache"].base)
    assert all(base is bases[0] is not None for base in bases)
    assert stream.state["cache"][0, :, 0].tolist() == [4, 5, 2, 3]


PROGRAM = """
#include <stdio.h>
#include "ring.h"
int main(void) {
    static float cache[8], row[2];
    static char arena[4096] __attribute__((aligned(64)));
    static int64_t at;
    static ring_plan plan;
    ring_tensor inputs[3] = {{cache, {1, 4, 2}}, {row, {1, 1, 2}}, {&at, {1}}};
    ring_tensor outputs[1] = {{cache, {0}}};
    ring_context context = {0};
    context.arena = arena, context.arena_bytes = sizeof arena;
    if (ring_make_plan(&plan, 1, inputs, outputs, NULL)) return 1;
    for (at = 0; at < 6; at++) {
        row[0] = (float)at;
        if (ring_run(&plan, &context, inputs, outputs, NULL)) return 2;
    }
    printf("%g %g %g %g", cache[0], cache[2], cache[4], cache[6]);
}"""


def test_exported_c_takes_one_buffer_for_both_ends(tmp_path):
    onnxcc.export(parsed(RING), tmp_path / "c", name="ring", target="scalar", check=False)
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-Ic", "main.c", "c/ring.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "4 5 2 3"
