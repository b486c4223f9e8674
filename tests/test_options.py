import subprocess
import sys

import pytest

from onnxcc.base.errors import UsageError
from onnxcc.base.option_syntax import Bound
from onnxcc.base.options import Options


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a", ("a", None, None, None)),
        ("a:0[1 3 -1]", ("a:0", (1, 3, None), None, None)),
        (
            "a[?,32..64,2..,..9]",
            ("a", (None, Bound(32, 64), Bound(2, None), Bound(0, 9)), None, None),
        ),
        ("a{u8}[1]", ("a", (1,), "uint8", None)),
        ("a[]{boolean}->True", ("a", (), "bool", (True,))),
        ("a[2]{f32}->[0.5, -1]", ("a", (2,), "float32", (0.5, -1))),
        ("x[0].y[4]", ("x[0].y", (4,), None, None)),
    ],
)
def test_input_syntax(text, expected):
    assert Options(input=f"{text},other").input_specs()[0][1:] == expected


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"input": "a[1,3"}, "brackets"),
        ({"input": "a[1,x]"}, "whole number"),
        ({"input": "a[9..2]"}, "lowest"),
        ({"input": "a{f33}"}, "f32"),
        ({"input": "a->"}, "after the arrow"),
        ({"input": 3}, "as str"),
        ({"layout": "[n,c,h]->[n*c,h]"}, "not merge"),
        ({"input_shape": "1,3"}, "Write shapes"),
        ({"batch": 0}, "1 or more"),
        ({"mean_values": "1,2,3"}, "R,G,B"),
        ({"scale_values": "[1,0,1]"}, "zero"),
        ({"scale": 2, "scale_values": "[1]"}, "only one"),
        ({"scale": "x"}, "finite"),
        ({"layout": "nchh"}, "letter"),
        ({"target_layout": "nhwc"}, "source_layout"),
        ({"data_type": "int8"}, "FP16"),
        ({"freeze_placeholder_with_value": "a"}, "name->value"),
        ({"threads": 0}, "1 or more"),
        ({"precision": "f16"}, "f32, half or bf16"),
        ({"input_shapes": "[1]"}, 'mean "input_shape"'),
    ],
)
def test_mistakes(keywords, words):
    with pytest.raises(UsageError, match=words):
        Options.of(**keywords)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("input_shape", [1, 3, None, "32..64"], "[1,3,?,32..64]"),
        ("input_shape", [(1, 3), []], "[1,3],[]"),
        ("input", {"x": (1, -1), "y": [2]}, "x[1,-1],y[2]"),
        ("output", ["a", "b"], "a,b"),
        ("mean_values", {"x": [0.5, 1]}, "x[0.5,1]"),
        ("layout", {"x": "nchw->nhwc"}, "x(nchw->nhwc)"),
    ],
)
def test_python_may_give_lists_and_dicts(name, value, text):
    assert Options(**{name: value}) == Options(**{name: text})


def test_fingerprint_ignores_only_threads():
    assert Options(threads=4).fingerprint() == Options().fingerprint()
    variants = [Options(), Options(batch=2), Options(target="other"), Options(scale=2.0)]
    assert len({options.fingerprint() for options in variants}) == len(variants)


def test_a_prepared_model_keeps_the_build_options_only():
    build = {"threads": 2, "optimize": "memory", "precision": "bf16", "capacity": 9, "plugin": "a"}
    assert Options(batch=2, compress_to_fp16=True, **build).for_prepared() == Options(**build)


def test_a_cached_start_needs_no_heavy_imports():
    code = (
        "import sys, onnxcc.base.options, onnxcc.base.sources, onnxcc.runtime.cache\n"
        "import onnxcc.tools.data.files\n"
        "assert not {'onnx', 'onnx_ir', 'PIL', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
