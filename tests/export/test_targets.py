"""Exports build without warnings and give the right results, on each target and compiler."""

import platform

import numpy as np
import pytest
from random_networks import QuantizedNetwork, separable
from text_models import floats, parse, run
from toolchains import (
    CORTEX,
    STRICT,
    assert_runs_right,
    classifier,
    detections,
    detector,
    needs,
    output_of,
    run_on_board,
)

import onnxcc
from onnxcc.targets import TARGETS, find_target, runs_here

pytestmark = needs("make")
SHAPES = [(1, 3, 37, 22), (3, 3, 5, 9)]
X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
X86_HERE = [name for name in TARGETS if name.startswith("x86") and runs_here(TARGETS[name])]
ARM64 = ["aarch64-linux-gnu-gcc", "qemu-aarch64"]


@pytest.mark.parametrize(
    ("target", "compiler", "optimize"),
    [
        pytest.param("host", "gcc", "speed", marks=needs("gcc")),
        pytest.param("host", "clang", "memory", marks=needs("clang")),
        pytest.param("x86-64-avx2", "gcc", "memory", marks=[X86, needs("gcc")]),
        pytest.param("x86-64", "clang", "speed", marks=[X86, needs("clang")]),
    ],
)
def test_one_build_serves_every_size(target, compiler, optimize, tmp_path):
    model = classifier()
    project = onnxcc.export(model, tmp_path, target=target, optimize=optimize)
    project.make(f"CC={compiler}", STRICT)
    if not runs_here(TARGETS.get(target, TARGETS["scalar"])):
        pytest.skip("it builds, but this processor cannot run it")
    assert project.make(f"CC={compiler}", STRICT, "check").endswith("passed\n")
    for shape in SHAPES:
        assert_runs_right(project, model, {"x": floats(*shape)})


@needs("gcc", "clang")
@pytest.mark.parametrize("make_model", [classifier, detector])
def test_the_scalar_target_is_standard_c99(make_model, tmp_path):
    onnxcc.export(make_model(), tmp_path, target="scalar", check=False)
    for compiler in ("gcc", "clang"):
        flags = ("-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only")
        output_of(compiler, *flags, tmp_path / "model.c")


@needs("gcc")
@pytest.mark.parametrize("optimize", ["speed", "memory"])
def test_nothing_is_touched_outside_the_arena(optimize, tmp_path):
    model, checks = classifier(), "-fsanitize=address,undefined -fno-sanitize-recover=all"
    project = onnxcc.export(model, tmp_path, optimize=optimize, check=False)
    project.make("CC=gcc", f"CFLAGS=-O0 {checks}")
    for shape in [*SHAPES, (1, 3, 1, 1)]:
        assert_runs_right(project, model, {"x": floats(*shape)})


@needs(*ARM64)
def test_arm64(tmp_path):
    model = classifier()
    project = onnxcc.export(model, tmp_path, target="aarch64-linux")
    arguments = ("CC=aarch64-linux-gnu-gcc", STRICT, "LDFLAGS=-static", "RUNNER=qemu-aarch64")
    assert project.make(*arguments, "all", "check").endswith("passed\n")
    assert_runs_right(project, model, {"x": floats(*SHAPES[0])}, ["qemu-aarch64"])


@needs("arm-linux-gnueabihf-gcc", "qemu-arm")
def test_armv7(tmp_path):
    model = classifier()
    project = onnxcc.export(model, tmp_path, target="armv7-linux")
    arguments = (STRICT, "LDFLAGS=-static", "RUNNER=qemu-arm")
    assert project.make(*arguments, "all", "check").endswith("passed\n")
    assert_runs_right(project, model, {"x": floats(*SHAPES[0])}, ["qemu-arm"])
    project.build_library()  # by Zig's Clang, which puts all the arithmetic on NEON
    output_of("arm-linux-gnueabihf-gcc", "-static", "selftest.c", "libmodel.a", "-lm", cwd=tmp_path)
    assert output_of("qemu-arm", tmp_path / "a.out").endswith("passed\n")


@pytest.mark.parametrize(
    ("target", "compiler", "runner"),
    [
        pytest.param("host", "clang", [], marks=needs("clang")),
        *(pytest.param(name, "gcc", [], marks=[X86, needs("gcc")]) for name in X86_HERE),
        pytest.param("aarch64-linux", ARM64[0], ARM64[1:], marks=needs(*ARM64)),
    ],
)
def test_narrow_integers_are_widened_and_wrapped(target, compiler, runner, tmp_path):
    kinds = {"int8": 3, "uint8": 2, "int16": 5, "uint16": 4}
    inputs = ", ".join(f"{kind}[2, 37] {kind}s" for kind in kinds)
    outputs = ", ".join(f"int32[2, 37] wide_{kind}, {kind}[2, 37] cut_{kind}" for kind in kinds)
    nodes = (
        f"wide_{kind} = Cast<to = 6>({kind}s) cut_{kind} = Cast<to = {code}>(x)"
        for kind, code in kinds.items()
    )
    model = parse(f"g (int32[2, 37] x, {inputs}) => ({outputs}) {{ {' '.join(nodes)} }}")
    x = np.random.default_rng(0).integers(-(2**20), 2**20, (2, 37), np.int32)
    project = onnxcc.export(model, tmp_path, target=target, check=False)
    project.make(f"CC={compiler}", STRICT, "LDFLAGS=-static")
    assert_runs_right(project, model, {"x": x} | {f"{k}s": x.astype(k) for k in kinds}, runner)


@needs("clang")
def test_a_quantized_model_builds_without_warnings(tmp_path):
    project = onnxcc.export(separable(QuantizedNetwork([1, 3, 8, 8]), blocks=1), tmp_path)
    assert project.make("CC=clang", STRICT, "check").endswith("passed\n")


@needs(*ARM64)
def test_a_library_for_arm64_needs_no_cross_compiler(tmp_path):
    onnxcc.export(classifier(), tmp_path, target="aarch64-linux", library=True)
    link = ("aarch64-linux-gnu-gcc", "-static", "selftest.c", "libmodel.a", "-lm")
    output_of(*link, cwd=tmp_path)
    assert output_of("qemu-aarch64", tmp_path / "a.out").endswith("passed\n")


@needs(*CORTEX)
@pytest.mark.parametrize("target", ["cortex-m0", "cortex-m4", "cortex-m33", "cortex-m55"])
def test_floats_on_cortex_m(target, tmp_path):
    model, x = classifier("1, 3, 32, 16"), floats(1, 3, 32, 16, seed=1)
    project = onnxcc.export(model, tmp_path, target=target)
    assert project.make(STRICT, "all", "check").endswith("passed\n")
    actual = run_on_board(project, {"x": x})["y"]
    np.testing.assert_allclose(actual, run(model, x=x)[0], atol=1e-5)


@needs(*CORTEX)
def test_a_quantized_model_streams_in_bytes_on_cortex_m4(tmp_path):
    model, x = separable(QuantizedNetwork([1, 3, 48, 8])), floats(1, 3, 48, 8, seed=1)
    project, row = onnxcc.export(model, tmp_path, target="cortex-m4"), 32 * 8
    assert project.max_arena_bytes <= 16 * row  # three windows of three rows, and scratch
    assert project.make(STRICT, "all", "check").endswith("passed\n")
    (actual,) = run_on_board(project, {"x": x}).values()
    np.testing.assert_array_equal(actual, run(model, x=x)[0])


@needs(*CORTEX)
def test_cortex_m7_runs_control_flow(tmp_path):
    sizes = "boxes[1,1..50,4],scores[1,1,1..50]"
    project = onnxcc.export(detector(), tmp_path, detections(9, 4), target="cortex-m7", input=sizes)
    assert project.make(STRICT, "check").endswith("passed\n")


@needs(*CORTEX, "cmake")
def test_cmake_builds_for_a_microcontroller(tmp_path):
    onnxcc.export(classifier("1, 3, 8, 8"), tmp_path, target="cortex-m4", check=False)
    settings = ["SYSTEM_NAME=Generic", "C_COMPILER=arm-none-eabi-gcc"]
    settings += ["TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"]
    output_of("cmake", "-B", "build", *(f"-DCMAKE_{each}" for each in settings), cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)
    assert "T model_run" in output_of("arm-none-eabi-nm", tmp_path / "build" / "libmodel.a")


def test_code_for_another_processor_is_not_run(tmp_path):
    project = onnxcc.export(classifier("1, 3, 8, 8"), tmp_path, target="cortex-m4", check=False)
    with pytest.raises(onnxcc.UsageError, match="cannot run code for cortex-m4"):
        project.run({"x": floats(1, 3, 8, 8)})


@pytest.mark.parametrize(
    ("name", "safe"),
    [("cortex-a73", "aarch64-linux"), ("cortex-a7", "armv7-linux"), ("cortex-r52", "scalar")],
)
def test_an_unknown_core_gets_a_target_that_runs_on_it(name, safe):
    with pytest.raises(onnxcc.UsageError, match=safe):
        find_target(name)
