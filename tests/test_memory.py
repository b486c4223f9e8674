"""Compiling leaves nothing behind in the process. benchmarks/memory.py is the long check."""

import gc

import small_models

import onnxcc
from onnxcc.loops import Scalar, Tensor
from onnxcc.symbolic import Atom


def compiler_objects():
    gc.collect()
    return sum(issubclass(type(each), Scalar | Tensor | Atom) for each in gc.get_objects())


def test_a_compile_leaves_no_expressions_behind():
    onnxcc.inspect(small_models.segmenter())
    before = compiler_objects()
    onnxcc.inspect(small_models.segmenter())
    assert compiler_objects() <= before
