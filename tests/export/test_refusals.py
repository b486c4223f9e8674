"""An export says what it needs, and spoils nothing when it fails."""

import pytest
from text_models import floats, parse
from toolchains import classifier, detector

import onnxcc
from onnxcc.compiler.codegen.tables import Tables

RELU = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
INDICES = parse("g (float[100] x) => (int64[1, ?] y) { y = NonZero(x) }")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_export_replaces_its_own_files_and_keeps_the_others(tmp_path):
    onnxcc.export(RELU, tmp_path, name="old")
    (tmp_path / "notes.txt").write_text("mine")
    onnxcc.export(RELU, tmp_path, name="new", check=False)
    names = {path.name for path in tmp_path.iterdir()}
    assert {"new.c", "notes.txt"} <= names
    assert not {"old.c", "old_weights.bin", "selftest.c"} & names


@pytest.mark.parametrize("earlier", [False, True], ids=["foreign", "edited"])
def test_no_file_of_the_users_is_overwritten(earlier, tmp_path):
    if earlier:
        onnxcc.export(RELU, tmp_path, check=False)
    (tmp_path / "Makefile").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(onnxcc.UsageError, match='"Makefile"'):
        onnxcc.export(RELU, tmp_path, check=False)
    assert contents(tmp_path) == before


def test_nothing_is_written_through_a_link(tmp_path):
    (tmp_path / "model.c").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(onnxcc.UsageError, match=r'"model\.c"'):
        onnxcc.export(RELU, tmp_path, check=False)
    assert not (tmp_path / "elsewhere").exists()


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "taken").write_text("mine")
    for place in ("taken", "taken/below"):
        with pytest.raises(onnxcc.UsageError, match="taken"):
            onnxcc.export(RELU, tmp_path / place, check=False)
    assert contents(tmp_path) == {tmp_path / "taken": b"mine"}


@pytest.mark.parametrize("place", ["earlier", "new/deep"])
def test_a_full_disk_leaves_things_as_they_were(place, tmp_path, monkeypatch):
    def full(self, file, threads):
        raise OSError(28, "No space left on device")

    onnxcc.export(RELU, tmp_path / "earlier", check=False)
    before = contents(tmp_path)
    monkeypatch.setattr(Tables, "write_weights", full)
    with pytest.raises(onnxcc.UsageError, match="No space left"):
        onnxcc.export(RELU, tmp_path / place, check=False)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (RELU, {"name": "9lives"}, "--name"),
        (RELU, {"name": "math"}, "my_math"),
        (RELU, {"target": "cortex-m5"}, "no target"),
        (RELU, {"backends": "native,onnxruntime"}, "Leave out --backends"),
        (RELU, {"capacity": 5}, "no use"),
        (INDICES, {"capacity": "many"}, "cannot be read"),
        (INDICES, {"capacity": "cuont=5"}, "count"),
        (classifier(), {"target": "cortex-m4"}, r'--input "x\[MIN..MAX,3,MIN..MAX,MIN..MAX\]"'),
        (
            parse("g (float[2, 3] x, int64[1] axes) => (float[?] y) { y = Unsqueeze(x, axes) }"),
            {},
            '--input "axes->VALUE"',
        ),
        (
            parse("g (float[9999, 9999] x) => (int64[2, ?] y) { y = NonZero(x) }"),
            {"target": "cortex-m4"},
            "--capacity count=MAX",
        ),
    ],
)
def test_the_remedy_is_named(model, options, message, tmp_path):
    with pytest.raises(onnxcc.Error, match=message):
        onnxcc.export(model, tmp_path / "project", check=False, **options)
    assert not contents(tmp_path)


def test_data_that_the_model_refuses(tmp_path):
    with pytest.raises(onnxcc.InputError, match='"x"'):
        onnxcc.export(RELU, tmp_path / "project", {"x": floats(5)})
    assert not contents(tmp_path)


def test_a_capacity_lowers_the_maximum(tmp_path):
    free, bounded = (
        onnxcc.export(INDICES, tmp_path, check=False, capacity=capacity).max_arena_bytes
        for capacity in (None, 4)
    )
    assert free - bounded >= 90 * 8


def test_without_bounds_the_header_says_how_to_get_a_maximum(tmp_path):
    assert onnxcc.export(detector(), tmp_path, check=False).max_arena_bytes is None
    assert "There is no MODEL_MAX_ARENA_BYTES" in (tmp_path / "model.h").read_text()


@pytest.mark.parametrize("option", [{"compress_to_fp16": True}, {"data_type": "FP16"}, {"seed": 0}])
def test_an_option_that_would_have_no_effect(tmp_path, option):
    with pytest.raises(onnxcc.UsageError, match=f"--{next(iter(option))}"):
        onnxcc.export(classifier(), tmp_path / "c", **option)
    assert not (tmp_path / "c").exists()
