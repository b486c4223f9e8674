from pathlib import Path

import onnx

from onnxcc.base import limits
from onnxcc.frontend.ops import catalog


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    remedy = "python -c 'from onnxcc.ops import catalog; print(end=catalog.markdown())'"
    assert page.read_text() == catalog.markdown(), f"write it again with {remedy}"


def test_every_standard_operator_is_supported_or_refused_by_name():
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = {s.name for s in schemas if not s.domain and s.since_version <= limits.LAST_OPSET}
    standard -= {entry.name for entry in catalog.supported() if not entry.domain}
    assert standard == {
        *("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")
    }
