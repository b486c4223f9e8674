import pickle
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub import errors
from text_models import floats, parse, prepare, run

from onnxcc.base.errors import Error, UsageError
from onnxcc.base.files import atomic_write
from onnxcc.base.sources import resolve

ADD = "g (float[4] x) => (float[4] y) { y = Add(x, w) }"


def test_every_form_has_the_same_digest(tmp_path):
    model, path = parse(ADD, w=floats(4)), tmp_path / "é m.onnx"
    onnx.save(model, path)
    sources = [resolve(each) for each in (model, path, str(path), path.read_bytes())]
    assert len({pickle.loads(pickle.dumps(source)).digest() for source in sources}) == 1
    assert resolve(b"other").digest() != sources[0].digest()


def test_wrong_sources(tmp_path):
    (tmp_path / "model.onnx").touch()
    for source, words in [
        (tmp_path, "folder.*model.onnx"),
        (tmp_path / "modle.onnx", 'not exist. Did you mean "model.onnx"'),
        (3, "type int"),
        ("hf://owner/repo", "OWNER/REPO/FILE"),
    ]:
        with pytest.raises(Error, match=words):
            resolve(source)


def test_hub_model_brings_its_weights_through_cache_links(tmp_path, monkeypatch):
    model = parse(ADD, w=floats(4))
    model.metadata_props.add(key="location", value="Paris")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "commit"
    blobs.mkdir()
    onnx.save(model, blobs / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        link = snapshot / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blobs / link.name)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    prepared = prepare("hf://models/o/r@refs/pr/1/onnx/m.onnx")
    assert asked == [("o/r", "onnx/m.onnx", "refs/pr/1"), ("o/r", "onnx/w", "commit")]
    np.testing.assert_array_equal(run(prepared, x=np.zeros(4, "f"))[0], floats(4))


def test_hub_failures(monkeypatch):
    def offline(*arguments, **keywords):
        raise errors.LocalEntryNotFoundError("no")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(UsageError, match="offline"):
        resolve("hf://o/r/m.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match=r"pip install .onnxcc\[hub\]"):
        resolve("hf://o/r/m.onnx")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
    for wrong in (tmp_path, tmp_path / "no" / "out"):
        with pytest.raises(UsageError, match="cannot write"), atomic_write(wrong):
            pass
