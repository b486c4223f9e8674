import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import op_types, prepare, run

from onnxcc.frontend.simplify import simplify


@pytest.fixture
def rewritten():
    """Simplifies a model, checks the result on each feed, and gives its operators."""

    def check(model, *feeds, tolerance=1e-5, **settings):
        prepared = prepare(model)
        simplify(prepared, **settings)
        result = check.model = ir.to_proto(prepared.model)
        onnx.checker.check_model(result, full_check=True)
        assert result.opset_import[0].version == model.opset_import[0].version
        assert [v.name for v in result.graph.input] == [v.name for v in model.graph.input]
        assert [v.name for v in result.graph.output] == [v.name for v in model.graph.output]
        assert feeds
        for feed in feeds:
            for actual, expected in zip(run(result, **feed), run(model, **feed), strict=True):
                np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        return op_types(prepared)

    return check
