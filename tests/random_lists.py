"""Compares onnxcc with onnxruntime on random programs that keep lists in branches and loops.

python tests/random_lists.py 0 200             # these seeds; the flags are those of fuzz.py
python tests/random_lists.py 7 8 --show        # one program, as text

Every value is an integer, so results must be equal. One build has to serve all of a program's runs.
"""

import itertools
import random

import fuzz
import numpy as np
import onnx
from text_models import parse, session

import onnxcc

# For each axis of a program's tensors: its size, or None if that differs between them.
_SHAPES = [(2, 3), (), (None, 3), (2, None), (None, None), (None,), (1, None, 2)]
_LENGTHS = (0, 1, 3, 6)


class Program:
    """Its variables are two lists, and a number `s` into which all that it reads is hashed."""

    def __init__(self, seed, borders=True):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.shape, self.lines, self.counters = _SHAPES[seed % len(_SHAPES)], [], []
        self.ragged = [axis for axis, size in enumerate(self.shape) if size is None]
        self.axis = self.random.choice(self.ragged or range(len(self.shape)) or [None])
        self.takes_list = borders and self.random.random() < 0.3
        self.variables = {"s": self.node("ReduceSum <keepdims = 0>", "x")}
        self.variables["a"] = "given" if self.takes_list else self.start()
        self.variables["b"] = self.start()
        for _ in range(self.random.randint(2, 3)):
            self.random.choice([self.loop, self.loop, self.statement])(0)
        for name in "ab":
            self.unless_empty(name, self.join)
        outputs = [f"int64 {self.node('Identity', self.variables['s'])}"]
        for name in "ab" * borders:
            outputs.append(f"seq(int64[]) {self.node('Identity', self.variables[name])}")
        sizes = ",".join(str(size or "?") for size in self.shape)
        given = f", seq(int64{f'[{sizes}]' if sizes else ''}) given" * self.takes_list
        body = "\n".join(self.lines)
        self.model = parse(f"g (int64[n] x{given}) => ({', '.join(outputs)}) {{ {body} }}", 17)

    def feeds(self):
        generator = np.random.default_rng(0)
        for length in _LENGTHS:
            feed = {"x": generator.integers(0, 50, length)}
            if self.takes_list:
                shapes = ([n or generator.integers(4) for n in self.shape] for _ in range(length))
                feed["given"] = [np.asarray(generator.integers(0, 9, shape)) for shape in shapes]
            yield feed

    def name(self):
        return f"v{next(self._numbers)}"

    def node(self, operator, *inputs):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.lines.append(f"{(result := self.name())} = {operator} ({', '.join(names)})")
        return result

    def constant(self, value):
        array = np.asarray(value)
        kind = f"int64[{','.join(map(str, array.shape))}]" if array.ndim else "int64"
        return self.node(f"Constant <value = {kind} {{{','.join(map(str, array.flat))}}}>")

    def below(self, limit):
        """An integer that is a constant, or follows from the input's size, a trip or the data."""
        size = self.node("Size", "x")
        source = self.random.choice([self.random.randint(0, 3), size, *self.counters, *[None] * 2])
        return self.node("Mod", self.variables["s"] if source is None else source, limit)

    def vector(self, scalar):
        return self.node("Unsqueeze", scalar, [0])

    def tensor(self, along=None):
        """A new tensor for a list. It is `along` long on the axis that is split and joined."""
        shape = [along if along and a == self.axis else n or 3 for a, n in enumerate(self.shape)]
        values = np.arange(np.prod(shape, dtype=int)).reshape(shape) + self.random.randint(0, 9)
        result = self.node("Add", values, self.variables["s"])
        for axis in self.ragged:
            if not (along and axis == self.axis):
                result = self.node("Slice", result, [0], self.vector(self.below(4)), [axis])
        return result

    def start(self):
        if count := self.random.randint(0, 2):
            return self.node("SequenceConstruct", *(self.tensor() for _ in range(count)))
        return self.node("SequenceEmpty <dtype = 7>")

    def hash(self, tensor):
        flat = self.node("Reshape", self.node("Unsqueeze", tensor, [0]), [-1])
        flat = self.node("Concat <axis = 0>", self.node("Shape", tensor), flat, [1])
        total = self.node("ReduceSum <keepdims = 0>", self.node("CumSum", flat, 0))
        mixed = self.node("Add", self.node("Mul", self.variables["s"], 5), total)
        self.variables["s"] = self.node("Mod", mixed, 1009)

    def position(self, name, spare=0):
        if self.random.random() < 0.4:
            return self.random.choice([0] if spare else [0, -1])
        length = self.node("SequenceLength", self.variables[name])
        return self.below(self.node("Add", length, spare))

    def append(self, name, tensor=None):
        tensor = tensor or self.tensor()
        self.variables[name] = self.node("SequenceInsert", self.variables[name], tensor)

    def insert(self, name):
        operands = self.variables[name], self.tensor(), self.position(name, 1)
        self.variables[name] = self.node("SequenceInsert", *operands)

    def erase(self, name):
        self.variables[name] = self.node("SequenceErase", self.variables[name], self.position(name))

    def read(self, name):
        self.hash(tensor := self.node("SequenceAt", self.variables[name], self.position(name)))
        if self.random.random() < 0.5:
            self.append(self.random.choice("ab"), self.node("Add", tensor, 1))

    def join(self, name):
        source, operator = self.variables[name], f"ConcatFromSequence <axis = {self.axis}>"
        if len(self.ragged) > 1:
            source = self.mapped(source, lambda x: self.node("Reshape <allowzero = 1>", x, [1, -1]))
            operator = "ConcatFromSequence <axis = 1>"
        elif not self.ragged and (self.axis is None or self.random.random() < 0.5):
            axis = self.random.randint(0, len(self.shape))
            operator = f"ConcatFromSequence <axis = {axis}, new_axis = 1>"
        self.hash(self.node(operator, source))

    def split(self, name):
        if self.axis is None:
            self.variables[name] = self.node("SplitToSequence <keepdims = 0>", "x")
            return
        operator, size = f"SplitToSequence <axis = {self.axis}>", self.shape[self.axis]
        if size:
            operands = self.tensor(2 * size), size
        elif self.random.random() < 0.5:
            operands = self.tensor(5), self.node("Add", self.below(3), 1)
        else:
            sizes = self.node("Concat <axis = 0>", self.node("Mod", "x", 3), [1])
            whole = self.node(
                "Slice", self.tensor(13), [0], self.node("ReduceSum", sizes), [self.axis]
            )
            operands = whole, sizes
        self.variables[name] = self.node(operator, *operands)

    def mapped(self, source, function):
        outer, self.lines, item = self.lines, [], self.name()
        result = function(item)
        body, self.lines = "\n".join(self.lines), outer
        graph = f"{self.name()} (int64[] {item}) => (int64[] {result}) {{ {body} }}"
        return self.node(f"SequenceMap <body = {graph}>", source)

    def map(self, name):
        self.variables[name] = self.mapped(self.variables[name], lambda x: self.node("Add", x, 3))

    def assign(self, name):
        other = self.variables["b" if name == "a" else "a"]
        self.variables[name] = self.random.choice([self.start, lambda: other])()

    def statement(self, depth):
        name = self.random.choice("aab")
        kinds = [self.append] * 8 + [self.insert, self.split, self.map, self.assign]
        guarded = [self.read] * 4 + [self.erase, self.join]
        nested = [self.loop, self.branch, self.branch] * (depth < 2)
        kind = self.random.choice(kinds + guarded + nested)
        if kind in guarded:
            self.unless_empty(name, kind)
        else:
            kind(depth if kind in nested else name)

    def statements(self, depth, least):
        for _ in range(self.random.randint(least, 2)):
            self.statement(depth + 1)

    def subgraph(self, fill, inputs="", extra=list):
        outer, before, self.lines = self.lines, dict(self.variables), []
        fill()
        results = [self.node("Identity", each) for each in self.variables.values()]
        outputs = ", ".join([*extra(), *self.declared(results)])
        body, self.lines, self.variables = "\n".join(self.lines), outer, before
        return f"{self.name()} ({inputs}) => ({outputs}) {{ {body} }}"

    def declared(self, names):
        return [f"{kind} {name}" for kind, name in zip(["int64", *["seq(int64[])"] * 2], names)]

    def rebind(self, call):
        self.variables = {variable: self.name() for variable in self.variables}
        self.lines.append(f"{', '.join(self.variables.values())} = {call}")

    def choose(self, condition, if_true, if_false):
        first, second = self.subgraph(if_true), self.subgraph(if_false)
        self.rebind(f"If ({condition}) <then_branch = {first}, else_branch = {second}>")

    def unless_empty(self, name, action):
        filled = self.node("Greater", self.node("SequenceLength", self.variables[name]), 0)
        self.choose(filled, lambda: action(name), lambda: None)

    def branch(self, depth):
        condition = self.node("Equal", self.below(2), 0)
        self.choose(condition, lambda: self.statements(depth, 1), lambda: self.statements(depth, 0))

    def loop(self, depth):
        trips = self.random.choice(
            [self.node("Size", "x"), self.below(5), self.constant(9 if depth else 2)]
        )
        counter, state, stops = (
            self.name(),
            [self.name() for _ in "sab"],
            self.random.random() < 0.3,
        )

        def fill():
            self.variables = dict(zip(self.variables, state))
            self.counters.append(counter)
            self.statements(depth, 1)
            self.counters.pop()

        def going():
            return [f"bool {self.node('Less', self.below(4) if stops else 0, 3)}"]

        inputs = ", ".join([f"int64 {counter}", f"bool {self.name()}", *self.declared(state)])
        operands = ", ".join([trips, self.node("Less", 0, 1), *self.variables.values()])
        self.rebind(f"Loop ({operands}) <body = {self.subgraph(fill, inputs, going)}>")


def _plain(value):
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.dtype, value.shape, value.tolist()


def fault(program, **options):
    """What is wrong with the program's results, or None."""
    reference = session(program.model)
    runs = [(feed, reference.run(None, feed)) for feed in program.feeds()]
    try:
        model, builds = onnxcc.compile(program.model, threads=1, **options), set()
        for feed, expected in runs:
            build, results = model.execute(feed)
            builds.add(build)
            if _plain(results) != _plain(expected):
                return f"gives {results} and not {expected} for {feed}"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if len(builds) == 1 else f"needs {len(builds)} builds"


def search(arguments):
    failed = 0
    for seed in range(arguments.first, arguments.end):
        program = Program(seed, not arguments.tensors)
        if arguments.show:
            print(onnx.printer.to_text(program.model))
        optimize = "memory" if seed % 3 == 0 else "speed"
        if found := fault(program, target=arguments.target, optimize=optimize):
            failed += 1
            print(f"seed {seed}: {' '.join(found.split())[:400]}", flush=True)
    print(f"{failed} of {arguments.end - arguments.first} programs differ")
    return failed


if __name__ == "__main__":
    fuzz.main(search, __doc__, "--tensors")
