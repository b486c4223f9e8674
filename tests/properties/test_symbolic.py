"""Random expressions, simplified as they are built, against Python's integers."""

import operator
import random

import pytest

from onnxcc import symbolic
from onnxcc.symbolic import Symbol

SEEDS = range(8)
_POINTS = 12

# Each operation on expressions, and its meaning on integers. A divisor is made positive first.
_OPERATIONS = [
    *[(each, each) for each in (operator.add, operator.add, operator.sub, operator.mul)],
    (symbolic.minimum, min),
    (symbolic.maximum, max),
    (symbolic.equal, operator.eq),
    (operator.lt, operator.lt),
    (lambda a, b: symbolic.select(a >= 3, a, b), lambda a, b: a if a >= 3 else b),
    (lambda a, b: symbolic.all_of(a > 0, b <= 4), lambda a, b: a > 0 and b <= 4),
    (lambda a, b: symbolic.any_of(a > b, symbolic.equal(b, 1)), lambda a, b: a > b or b == 1),
]
_DIVISIONS = [
    *[(each, each) for each in (operator.floordiv, operator.mod)] * 2,
    (symbolic.ceil_div, lambda a, b: -(-a // b)),
    (symbolic.truncating_div, lambda a, b: abs(a) // b * (1 if a >= 0 else -1)),
]


class World:
    """Two sizes, an index below one of them and a signed offset, at a few points."""

    def __init__(self, generator):
        self.random = generator
        height, width = Symbol("height", 0, 2**31, 640), Symbol("width", 1, 2**31, 7)
        index, offset = Symbol("index", 0, width.expr - 1), Symbol("offset", -9, 9)
        self.symbols, self.points = (height, width, index, offset), []
        for _ in range(_POINTS):
            h, w = (generator.choice([0, 1, 2, generator.randrange(70)]) for _ in range(2))
            values = (h, w + 1, generator.choice([0, w, w // 3]), generator.randint(-9, 9))
            self.points.append(dict(zip(self.symbols, values)))

    def expression(self, depth):
        """An expression, and its true value at each point."""
        if not depth or self.random.random() < 0.1:
            if self.random.random() < 0.35:
                number = self.random.choice([-3, -1, 0, 1, 2, 3, 4, 6, 8, 31, 32])
                return number, [number] * _POINTS
            symbol = self.random.choice(self.symbols)
            return symbol.expr, [point[symbol] for point in self.points]
        left, lefts = self.expression(depth - 1)
        if self.random.random() < 0.35:
            build, meaning = self.random.choice(_DIVISIONS)
            right, rights = self.expression(self.random.choice([0, 0, 1]))
            right, rights = symbolic.maximum(right, 1), [max(value, 1) for value in rights]
        else:
            build, meaning = self.random.choice(_OPERATIONS)
            right, rights = self.expression(self.random.randrange(depth))
        return build(left, right) + 0, [int(meaning(a, b)) for a, b in zip(lefts, rights)]

    def values(self, dim):
        return [int(symbolic.evaluate(dim, point.__getitem__)) for point in self.points]


def samples(seed, count=250):
    generator = random.Random(seed)
    for _ in range(count):
        world = World(generator)
        yield world, *world.expression(generator.randint(1, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_simplifying_keeps_the_value_within_its_bounds(seed):
    for world, dim, values in samples(seed):
        low, high = symbolic.bounds(dim)
        assert world.values(dim) == world.values(symbolic.recombine(dim)) == values, dim
        assert low <= min(values) and max(values) <= high, dim


@pytest.mark.parametrize("seed", SEEDS)
def test_text_and_substitution_keep_the_value(seed):
    for world, dim, values in samples(100 + seed, 100):
        code = compile(symbolic.show(dim), "size", "eval")
        for point, value in zip(world.points[:4], values):
            assert eval(code, {symbol.name: point[symbol] for symbol in point}) == value, dim
            assert symbolic.substitute(dim, point) == value, dim


def test_what_models_need_is_proved():
    height, width = (Symbol(name, 1, 2**31, 640).expr for name in ("height", "width"))
    row, column = Symbol("row", 0, height - 1).expr, Symbol("column", 0, width - 1).expr
    position = row * width + column
    assert (position // width, position % width) == (row, column)
    assert symbolic.proved(position < height * width)
    assert ((height + 1) // 2 + 1) // 2 == (height + 3) // 4
    assert symbolic.recombine(height // 8 * 8 + height % 8) == height
    assert not symbolic.proved(height // 2 * 2 >= height)


def test_memoized_rules_follow_narrowed_bounds():
    n = Symbol("n", 0, 100)
    with symbolic.memoizing():
        assert n.expr // 8 != 0
        assert not symbolic.proved(n.expr < 8)
        n.narrow(high=7)
        assert n.expr // 8 == 0
        assert symbolic.proved(n.expr < 8)
