"""Products by weights that stay as they are stored, against NumPy in float64."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from layers import Layers, errors
from onnx import TensorProto, helper

import onnxcc

TARGETS = ["host", "scalar", "cortex-a76"]
COLUMNS = 37


class Compact(Layers):
    """Keeps each output's right value."""

    def __init__(self):
        super().__init__()
        self.expected = {}

    def model(self):
        model = super().model()
        model.ir_version, model.opset_import[0].version = 10, 21
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    def expect(self, name, value):
        self.expected[self.output(name)] = value

    def rows(self, values):
        """An input with few rows and one with many, of which neither count is known."""
        return [(self.input(x, free=[1]), x.astype(np.float64)) for x in (values[:, :1], values)]

    def n_bits(self, values, bits, block, zero_points=False, **attributes):
        depth = values.shape[-1]
        blocks = -(-depth // block)
        codes = self.random.integers(0, 2**bits, (COLUMNS, blocks, block))
        codes[0], codes[1] = 0, 2**bits - 1
        scales = self.normal(COLUMNS, blocks)
        zeros = np.full((COLUMNS, blocks), 2 ** (bits - 1))
        stored = [packed(codes, bits), scales]
        if zero_points:
            zeros = self.random.integers(0, 2**bits, zeros.shape)
            stored.append(packed(zeros, bits))
        weights = ((codes - zeros[..., None]) * scales[..., None]).reshape(COLUMNS, -1)[:, :depth]
        sizes = {"K": depth, "N": COLUMNS, "bits": bits, "block_size": block}
        for name, x in self.rows(values):
            y = self.node(
                "MatMulNBits", name, *stored, domain="com.microsoft", **sizes, **attributes
            )
            self.expect(y, x @ weights.T)

    def product(self, name, weights):
        for x, value in self.rows(self.normal(1, 11, len(weights))):
            self.expect(self.node("MatMul", x, name), value @ weights.astype(np.float64))


def packed(codes, bits):
    fields = 8 // bits
    whole = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % fields)])
    groups = whole.reshape(*codes.shape[:-1], -1, fields)
    return (groups << bits * np.arange(fields)).sum(-1).astype(np.uint8)


def float_products():
    net = Compact()
    net.n_bits(net.normal(1, 11, 70), 4, 32)
    net.n_bits(net.normal(1, 11, 64), 2, 16, zero_points=True)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        weights = (net.normal(COLUMNS, 45) * 2.0 ** -(np.arange(45) ** 0.9)).astype(dtype)
        wide = net.node("Cast", weights, to=TensorProto.FLOAT)
        net.product(net.node("Transpose", wide), weights.T)
    codes, scales = net.random.integers(-128, 128, (45, COLUMNS), np.int8), net.normal(COLUMNS)
    net.product(net.node("DequantizeLinear", codes, scales, axis=1), codes * scales)
    codes, scales = net.random.integers(-8, 8, (40, COLUMNS)), net.normal(3, COLUMNS)
    real = net.node("DequantizeLinear", codes.astype(ml_dtypes.int4), scales, axis=0, block_size=16)
    net.product(real, codes * scales.repeat(16, 0)[:40])
    return net


@pytest.mark.parametrize("target", TARGETS)
def test_float_rows_get_the_dequantized_weights(target, tmp_path):
    net = float_products()
    names = {f"matmul {kind} weights" for kind in ("int2", "int4", "int8", "float16", "bfloat16")}
    assert net.kernels(target=target, precision="f32") == names
    assert max(errors(net.run(tmp_path, target, precision="f32"), net.expected).values()) < 2e-6


def test_bytes_that_wrap_around_are_not_taken_for_codes(tmp_path):
    net = Compact()
    codes, scales = net.random.integers(0, 256, (32, COLUMNS), np.uint8), net.normal(COLUMNS)
    steps = net.node("Cast", net.node("Sub", codes, np.uint8(100)), to=TensorProto.FLOAT)
    net.product(net.node("Mul", steps, scales), (codes - np.uint8(100)) * scales)
    assert max(errors(net.run(tmp_path), net.expected).values()) < 2e-6


def test_saving_memory_expands_no_panel(tmp_path):
    net = float_products()
    assert max(errors(net.run(tmp_path, optimize="memory"), net.expected).values()) < 2e-6


@pytest.mark.parametrize("target", ["x86-64-avx2", "x86-64-avx512+vnni", "cortex-a76"])
def test_byte_rows_are_exact_on_whole_steps_and_cannot_overflow(target, tmp_path):
    net = Compact()
    steps = net.random.integers(-127, 128, (1, 13, 150)).astype(np.float32)
    steps[..., ::16], steps[:, 0], steps[:, 1], steps[:, 2, :32] = 127, 127, -127, 0
    for bits, block, zero_points in ((4, 32, False), (4, 64, True), (8, 16, False)):
        net.n_bits(steps / 64, bits, block, zero_points, accuracy_level=4)
    assert "matmul int4 by int8" in net.kernels(target=target)
    assert max(errors(net.run(tmp_path, target), net.expected).values()) < 2e-6


def test_byte_rows_round_each_run_alone_and_keep_nans(tmp_path):
    net = Compact()
    x = net.normal(1, 6, 64) * np.float32([1, 1e-20, 1e20, 1, 1, 1])[:, None]
    x[0, 4, 9], x[0, 5, 40] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        net.n_bits(x, 4, 32, accuracy_level=4)
    (*_, actual), (*_, expected) = net.run(tmp_path).values(), net.expected.values()
    error = np.abs(actual - expected)[0, :4].max(1) / np.abs(expected)[0, :4].max(1)
    assert error.max() < 0.02
    assert not np.isfinite(actual[0, 4:]).any()


def test_an_export_that_keeps_rows_in_float32_passes_its_own_check(tmp_path):
    net = Compact()
    net.n_bits(net.normal(1, 2, 64), 4, 32, accuracy_level=4)
    onnxcc.export(net.model(), tmp_path / "c", target="scalar")
    subprocess.run(
        ["make", "-s", "check", "CFLAGS=-O1 -DTOLERANCE=1e-5"], cwd=tmp_path / "c", check=True
    )


def test_tables_are_converted_row_by_row(tmp_path):
    net = Compact()
    codes, scales = net.random.integers(0, 16, (2000, 64)), net.normal(2000, 2)
    ids = np.int64([[1999, 0, 7]])
    name = net.input(ids, free=[1])
    attributes = {"bits": 4, "block_size": 32, "domain": "com.microsoft"}
    rows = net.node("GatherBlockQuantized", packed(codes, 4), name, scales, **attributes)
    net.expect(rows, ((codes - 8) * scales.repeat(32, 1))[ids])
    halves = net.normal(2000, 64).astype(np.float16)
    wide = net.node("Cast", halves, to=TensorProto.FLOAT)
    net.expect(net.node("Gather", wide, name), halves[ids])
    assert max(errors(net.run(tmp_path), net.expected).values()) < 1e-6
    model = onnxcc.compile(net.model())
    build, _ = model.execute(net.feed)
    assert build.library.weights.size < 1.05 * (codes.size // 2 + scales.nbytes + halves.nbytes)


@pytest.mark.parametrize("target", ["host", "x86-64", "cortex-a76"])
def test_vectors_of_float16_convert_as_numpy_does(target, tmp_path):
    net = Compact()
    every = np.arange(2**16 - 3, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        between = np.concatenate([(wide[:-1] + wide[1:]) / 2, wide * 1.0003, [65520, 1e30]])
        between = between.astype(np.float32)
        net.expect(net.node("Cast", net.input(every), to=TensorProto.FLOAT), wide)
        narrow = net.node("Cast", net.input(between), to=TensorProto.FLOAT16)
        net.expect(narrow, between.astype(np.float16))
    for name, actual in net.run(tmp_path, target).items():
        np.testing.assert_array_equal(actual, net.expected[name])


@pytest.mark.parametrize("target", ["host", "cortex-a76"])
def test_attention_reads_a_cache_in_place(target, tmp_path):
    net = Compact()
    for queries, dtype in ((1, np.float32), (7, np.float32), (7, np.float16)):
        q = net.normal(2, 3, queries, 32)
        parts = [[net.normal(2, 3, n, 32).astype(dtype) for n in (30, queries)] for _ in "kv"]
        joined = [net.node("Concat", *(net.input(x, [2]) for x in p), axis=2) for p in parts]
        k, v = (net.node("Cast", name, to=TensorProto.FLOAT) for name in joined)
        scores = net.node(
            "MatMul", net.input(q, [2] * (queries > 1)), net.node("Transpose", k, perm=[0, 1, 3, 2])
        )
        keys, values = (np.concatenate(p, 2).astype(np.float64) for p in parts)
        powers = np.exp(q @ keys.swapaxes(2, 3))
        y = net.node("MatMul", net.node("Softmax", scores), v)
        net.expect(y, powers / powers.sum(3, keepdims=True) @ values)
    assert net.kernels(target=target) == {"attention", "loops"}
    assert max(errors(net.run(tmp_path, target), net.expected).values()) < 1e-5
