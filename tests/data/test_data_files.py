import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image

from onnxcc.base.arrays import Port
from onnxcc.base.errors import InputError
from onnxcc.tools.data.files import read_feeds, results_file

A, B = Port("a", np.dtype("f"), ()), Port("b", np.dtype("f"), ())


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("many").mkdir()
    for name, value in {"one": 1.0, "two": 2.0, "a": 3.0, "many/10": 10.0, "many/9": 9.0}.items():
        np.save(name, value)
    np.savez("named", b=2.0, a=1.0, extra=0)
    np.savez("plain", 1.0, 2.0)
    np.save("objects", np.array([{}]))
    for index in range(2):
        folder = Path(f"case/test_data_set_{index}")
        folder.mkdir(parents=True)
        for file, name, value in (
            ("input_0", "b", index),
            ("input_1", "", 5),
            ("output_0", "a", 0),
        ):
            tensor = onnx.numpy_helper.from_array(np.array(value, "f"), name)
            onnx.save_tensor(tensor, folder / f"{file}.pb")
    for name in ("bad.npy", "bad.npz", "bad.pb", "bad.png", "notes.txt"):
        Path(name).write_text("not data")


@pytest.mark.parametrize(
    ("arguments", "samples"),
    [
        ("named.npz plain.npz", [(1, 2), (1, 2)]),
        ("one.npy two.npy", [(1, 2)]),
        ("one.npy a.npy", [(3, 1)]),
        ("b=one.npy a=named.npz", [(1, 1)]),
        ("many b=two.npy", [(9, 2), (10, 2)]),
        ("a=many b=one.npy b=two.npy", [(9, 1), (10, 2)]),
        ("case", [(5, 0), (5, 1)]),
        ("case/test_data_set_1", [(5, 1)]),
    ],
)
def test_samples(arguments, samples):
    assert [(f["a"], f["b"]) for f in read_feeds(arguments.split(), [A, B], print)] == samples


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("one.npy", 'no data was given for "b"'),
        ("aa=one.npy", 'mean "a"'),
        ("absent.npy", "does not exist"),
        ("notes.txt", "no known kind"),
        ("objects.npy", "pickled"),
        ("bad.npy", "cannot read"),
        ("bad.npz", "cannot read"),
        ("bad.pb", "cannot read"),
        ("bad.png", "not that of an image"),
        ("a=many b=many b=one.npy", "different numbers"),
    ],
)
def test_mistakes(arguments, words):
    with pytest.raises(InputError, match=words):
        list(read_feeds(arguments.split(), [A, B], print))


def test_samples_are_read_one_at_a_time():
    assert next(read_feeds(["one.npy", "bad.npy"], [A], print))["a"] == 1


def read_image(shape, dtype="f", **keywords):
    notes, port = [], Port("x", np.dtype(dtype), shape)
    first, _ = read_feeds(["i.png", "i.png"], [port], notes.append, **keywords)
    (note,) = notes
    return first["x"], note


def test_image_layouts_and_scaling():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save("i.png")
    array, note = read_image(("n", 3, "h", "w"))
    np.testing.assert_allclose(array, [pixels.transpose(2, 0, 1) / 255], rtol=1e-6)
    assert "RGB NCHW" in note and "divided by 255" in note
    np.testing.assert_array_equal(read_image((1, 6, 8, 3), "uint8")[0], [pixels])
    np.testing.assert_array_equal(read_image(("h", "w", 3), raw_pixels=True)[0], pixels)
    assert read_image((2, 1, 5, 7))[0].shape == (2, 1, 5, 7)
    assert read_image((1, 3, 12, "w"))[0].shape == (1, 3, 12, 16)
    assert read_image((5, 7))[0].shape == (5, 7)
    with pytest.raises(InputError, match="cannot read the image"):
        list(read_feeds(["bad.png"], [Port("x", A.dtype, None)], print))


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P", "I;16"])
def test_image_modes_and_rotation(mode):
    grey = np.uint8([[0, 51, 102], [153, 204, 255]])
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    exif = Image.Exif()
    exif[0x0112] = 6
    (deep if mode == "I;16" else Image.fromarray(grey).convert(mode)).save("i.png", exif=exif)
    np.testing.assert_array_equal(read_image((3, "h", "w"), "uint8")[0], [np.rot90(grey, -1)] * 3)


def test_results_keep_any_name():
    names = ["file", "allow_pickle", "/a/b:0", "é\n"]
    with results_file("out.npz") as add:
        for name in names:
            add(name, np.array(1.5, ml_dtypes.bfloat16))
    with np.load("out.npz") as stored:
        assert {name: stored[name].item() for name in stored} == dict.fromkeys(names, 1.5)


TEXT_PORTS = [Port(name, A.dtype, ()) for name in ("input_ids", "attention_mask")]


def folder_of(pattern, names=("input_ids", "attention_mask")):
    for sample in (2, 10):
        for position, name in enumerate(names):
            path = Path("set", pattern.format(i=sample, n=name, k=position) + ".npy")
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, float(sample * 10 + position))
    return sorted(map(str, Path("set").rglob("*.npy")))


def values(arguments, ports=TEXT_PORTS, note=print):
    return [[x.item() for x in feed.values()] for feed in read_feeds(arguments, ports, note)]


@pytest.mark.parametrize(
    "pattern", ["{i}_{n}", "{n}_{i}", "{n}{i}", "s{i}.{n}", "{i}/{n}", "{n}/{i}"]
)
@pytest.mark.parametrize("names", [("input_ids", "attention_mask"), ("inputIds", "Attention-Mask")])
def test_files_go_to_the_inputs_that_they_name(pattern, names):
    listed = folder_of(pattern, names)
    assert values(["set"]) == values(listed) == [[20, 21], [100, 101]]


def test_the_longest_name_counts_and_other_files_are_reported():
    names, notes = ("ids", "decoder_ids", "label"), []
    listed = folder_of("{i}_{n}", names)
    ports = [Port(name, A.dtype, ()) for name in names[:2]]
    assert values(["set"], ports, notes.append) == [[20, 21], [100, 101]]
    assert "2_label.npy" in notes[0]
    with pytest.raises(InputError, match="cannot tell"):
        values(listed, ports)


def test_numbered_files_are_taken_in_turn():
    folder_of("sample{i}_input{k}")
    assert values(["set"]) == [[20, 21], [100, 101]]


@pytest.mark.parametrize("names", [("tokens", "mask"), ("input_ids", "mask")])
@pytest.mark.parametrize("pattern", ["{i}_{n}", "{n}_{i}", "{n}/{i}"])
def test_a_folder_whose_names_do_not_tell_is_refused(pattern, names):
    folder_of(pattern, names)
    with pytest.raises(InputError, match="not named after the inputs"):
        values(["set"])


def test_a_sample_that_lacks_a_file_is_refused():
    os.remove(folder_of("{i}_{n}")[0])
    with pytest.raises(InputError, match="one file per input"):
        values(["set"])


def test_the_numbers_in_test_data_are_positions():
    Path("keras").mkdir()
    for number in range(2):
        tensor = onnx.numpy_helper.from_array(np.array(number, "f"))
        onnx.save_tensor(tensor, f"keras/input_{number}.pb")
    assert values(["keras"], [Port(f"input_{n}", A.dtype, ()) for n in (1, 2)]) == [[0, 1]]


def test_nothing_in_a_folder_is_skipped_in_silence():
    Path("photos/cats/more").mkdir(parents=True)
    for name in ("1.JPG", "2.jfif", "3.avif", "more/4.png"):
        Image.new("RGB", (8, 8)).save(f"photos/cats/{name}")
    Path("photos/cats/5.heic").touch()
    Path("photos/again").symlink_to(".")
    notes = []
    assert len(list(read_feeds(["photos"], [Port("x", A.dtype, None)], notes.append))) == 3
    assert "more" in notes[0] and "5.heic" in notes[1]
