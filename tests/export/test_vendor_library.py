"""A custom operator's C may use headers and libraries that only the target's toolchain has."""

import numpy as np
import pytest
from text_models import parse
from toolchains import CORTEX, STRICT, needs, output_of

import onnxcc
from onnxcc.custom import Operators, Result, call_c

pytestmark = needs(*CORTEX)

ON_TARGET = """#include <arm_acle.h>
#include "vendor.h"
static int32_t clipped(int32_t x) { return __ssat(vendor_twice(x), 8); }
"""
PORTABLE = "static int32_t clipped(int32_t x) { return x > 63 ? 127 : x < -64 ? -128 : 2 * x; }\n"
UNLINKED = "int32_t vendor_twice(int32_t);\n#define clipped vendor_twice\n"
LOOP = """static int clip_all(const int32_t *x, int64_t count, int32_t *y) {
    for (int64_t k = 0; k < count; k++) y[k] = clipped(x[k]);
    return 0;
}"""
MODEL = parse("g (int32[3] x) => (int32[3] y) { y = Neg(x) }")
FEED = {"x": np.int32([-500, 7, 90])}


def plugin(head):
    operators = Operators()

    @operators.op("Neg")
    def clip(x):
        return call_c(head + LOOP, "clip_all", [x, x.size], Result(x.shape, x.dtype))

    return operators


def make_with_vendor(project, *goals):
    vendor = project.folder / "vendor"
    vendor.mkdir()
    (vendor / "vendor.h").write_text("int32_t vendor_twice(int32_t x);\n")
    (vendor / "vendor.c").write_text("long vendor_twice(long x) { return 2 * x; }\n")
    return project.make(STRICT, "CPPFLAGS=-Ivendor", "LDLIBS=vendor/vendor.c", *goals)


def test_code_for_the_target_alone(tmp_path):
    project = onnxcc.export(MODEL, tmp_path, target="cortex-m4", plugin=plugin(ON_TARGET))
    assert "ONNXCC_IN_PROCESS" in project.no_vector
    make_with_vendor(project)
    np.save(tmp_path / "x.npy", FEED["x"])
    emulator = ("qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting")
    output_of(*emulator, "-kernel", "example", "-append", ". x.npy", cwd=tmp_path)
    assert np.load(tmp_path / "output_0.npy").tolist() == [-128, 14, 127]
    assert not onnxcc.inspect(MODEL, target="cortex-m4", plugin=plugin(ON_TARGET)).problem


def test_a_portable_version_checks_the_vendors(tmp_path):
    both = plugin(f"#ifdef ONNXCC_IN_PROCESS\n{PORTABLE}#else\n{ON_TARGET}#endif\n")
    project = onnxcc.export(MODEL, tmp_path, FEED, target="cortex-m4", plugin=both)
    assert make_with_vendor(project, "check").endswith("passed\n")


def test_a_library_that_this_process_lacks(tmp_path):
    assert onnxcc.export(MODEL, tmp_path / "a", target="scalar", plugin=plugin(UNLINKED)).no_vector
    with pytest.raises(onnxcc.UsageError, match=r"vendor_twice.*--no-check"):
        onnxcc.export(MODEL, tmp_path / "b", plugin=plugin(UNLINKED))
