import ml_dtypes
import numpy as np
import pytest

from onnxcc.base.arrays import Port, coerce
from onnxcc.base.errors import InputError
from onnxcc.tools.data.random import random_feed


def port(dtype, shape=None, name="x"):
    return Port(name, np.dtype(dtype), shape)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", np.arange(6, dtype="f").reshape(2, 3).T),
        ("float32", np.arange(3, dtype=">f4")),
        ("float32", np.frombuffer(bytes(9), "f", offset=1)),
        ("float32", np.array([np.inf, np.nan, 0.5])),
        ("float32", [[1, 2]]),
        ("float32", 0.5),
        ("int64", np.int32(7)),
        ("int64", []),
        ("bool", [0, 1]),
        (ml_dtypes.bfloat16, np.float32([1.5])),
        (ml_dtypes.int4, np.int64([-8, 7])),
    ],
)
def test_conversions(dtype, value):
    array = coerce(port(dtype), value)
    assert array.dtype == np.dtype(dtype) and array.flags.c_contiguous and array.flags.aligned
    np.testing.assert_array_equal(array.astype(float), np.asarray(value, float), strict=True)


def test_a_fitting_array_is_not_copied():
    array = np.frombuffer(bytes(8), "f")
    assert coerce(port("f"), array) is array


@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [
        ("float32", np.array(1e300), "range"),
        ("int32", np.array([2**40]), "range"),
        ("uint64", np.array([-1]), "range"),
        (ml_dtypes.int4, np.array([8]), "range"),
        ("bool", [2], "range"),
        ("int64", [1.5], "takes int64"),
        ("float32", np.zeros(2, np.uint8), "is uint8"),
        ("float32", np.zeros(2, complex), "complex"),
        ("float32", "text", "takes float32"),
        ("float32", None, "object"),
        ("float32", [[1], [1, 2]], "equal lengths"),
    ],
)
def test_refusals(dtype, value, words):
    with pytest.raises(InputError, match=f'"x".*{words}'):
        coerce(port(dtype), value)


def test_random_feed():
    ports = [port("f", (50, 3)), port("int64", (50, 4), "ids"), port("bool", (), "flag")]
    feed = random_feed(ports)
    assert [(a.dtype, a.shape) for a in feed.values()] == [
        ("f", (50, 3)),
        ("i8", (50, 4)),
        ("?", ()),
    ]
    assert set(feed["ids"].flat) == {0, 1} and feed["ids"].any(axis=1).all()
    np.testing.assert_array_equal(feed["x"], random_feed(ports)["x"])
