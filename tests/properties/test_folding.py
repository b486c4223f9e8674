"""Constant folding's shortcuts for indexing agree with NumPy's general indexing."""

import random

import numpy as np

from onnxcc.loops import Tensor
from onnxcc.loops.scope import Scope


def random_index(chance, sizes, rank):
    """A function from loop variables to an index, as Reshape, Transpose, Tile and Slice make."""
    picks = [(chance.randrange(rank), chance.randrange(rank), chance.randrange(6)) for _ in sizes]
    steps = [chance.randint(1, 4) for _ in sizes]

    def entry(a, b, form, step):
        return (a, a, a // step, a * step + 1, a + b, 0 * a + step)[form]

    return lambda i: tuple(
        entry(i[a], i[b], form, step) % size
        for (a, b, form), step, size in zip(picks, steps, sizes)
    )


def test_loads_fold_to_what_numpy_indexes():
    chance = random.Random(0)
    for _ in range(600):
        sizes, shape = ([chance.randint(1, 6) for _ in range(chance.randint(1, 3))] for _ in "ab")
        array = np.arange(np.prod(sizes)).reshape(sizes)
        array = np.asfortranarray(array) if chance.random() < 0.3 else array
        index = random_index(chance, sizes, len(shape))
        with Scope().active():
            source = Tensor.constant(array)
            folded = Tensor(shape, array.dtype, lambda i, x=source, at=index: x[at(i)]).numpy()
        np.testing.assert_array_equal(folded, array[index(np.indices(shape))])
