"""The reorg example, in each of the three forms."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from text_models import floats, run

import onnxcc
from onnxcc.base.sources import resolve
from onnxcc.tools.export import export_c

FOLDER = Path(__file__).parents[2] / "examples" / "reorg"
MODEL = runpy.run_path(FOLDER / "make_model.py")["make_model"]()


@pytest.mark.parametrize(("form", "routines"), [("tensors", 0), ("c", 2), ("numpy", 4)])
def test_it_runs_at_any_size(form, routines):
    model = onnxcc.compile(MODEL, plugin=FOLDER / f"with_{form}.py")
    assert sum(layer.kernel == "routine" for layer in model.manifest.layers) == routines
    for size in [(26, 26), (2, 6), (300, 400)]:
        x = floats(1, 3, *size)
        np.testing.assert_allclose(
            model.run({"image": x})["features"], run(MODEL, image=x)[0], atol=1e-3, strict=True
        )
    with pytest.raises(onnxcc.Error, match='Reshape "split"'):
        model.run({"image": floats(1, 3, 5, 6)})


def export(form, folder):
    options = onnxcc.Options(plugin=FOLDER / f"with_{form}.py")
    return export_c(resolve(MODEL), options, folder, "reorg")


@pytest.mark.skipif(not (shutil.which("make") and shutil.which("cc")), reason="needs make and cc")
@pytest.mark.parametrize("form", ["tensors", "c"])
def test_the_first_two_forms_export(form, tmp_path):
    project, x = export(form, tmp_path / "project"), floats(1, 3, 26, 14)
    project.make("CFLAGS=-O1")
    np.testing.assert_allclose(
        project.run({"image": x})["features"], run(MODEL, image=x)[0], atol=1e-3, strict=True
    )


def test_numpy_does_not_export(tmp_path):
    with pytest.raises(onnxcc.UnsupportedError, match='Reshape "split" is a NumPy operator'):
        export("numpy", tmp_path / "project")
