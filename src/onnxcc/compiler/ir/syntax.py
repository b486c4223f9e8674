"""The nodes of the statement IR: expressions, statements and functions, close to C's own.

Python's operators build expressions, with plain numbers taken as literals:

    out.assign(total, total + call("vload", weights + 8) * row[k])

`codegen.printer` is the only code that turns these nodes into text.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType, storage_type
from onnxcc.targets.intrinsics import Intrinsic

type Operand = Expression | int | float

INDEX = "index_t"  # the C type of sizes, counters and offsets; see `Library.largest_index`
OFFSET = "ptrdiff_t"  # for those that cannot leave one buffer, and so fit a register


def pointer_type(dtype: DType, writable: bool = False) -> str:
    return f"{'' if writable else 'const '}{storage_type(dtype)} *"


def _operator(sign: str, swapped: bool = False) -> Callable[[Expression, Operand], Expression]:
    return lambda a, b: binary(b, sign, a) if swapped else binary(a, sign, b)


class Expression:
    """One node. What `detail` holds depends on `op`:

    number      the value and its dtype
    string      the bytes
    name        the name of a macro or of something that the fixed C declares
    variable    the prefix of its name; see `Variable`
    polynomial  the coefficient of each of `args`, then the constant term; see `polynomial`
    call        a `Function`, or the name of a helper or of a function of the C library
    unary, binary
                the operator
    cast        the C type
    list        the C type of the vector or array whose elements are `args`
    template    C from a table, in which {0} is the first of `args` and `$name` names a helper
    index, conditional, initializer
                nothing
    """

    __slots__ = ("args", "detail", "op")

    def __init__(self, op: str, detail: Any = None, *args: Operand) -> None:
        self.op, self.detail, self.args = op, detail, tuple(map(expression, args))

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __mod__ = _operator("/"), _operator("%")
    __and__, __or__ = _operator("&"), _operator("|")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    eq, ne, both, either = map(_operator, ("==", "!=", "&&", "||"))

    def __neg__(self) -> Expression:
        return Expression("unary", "-", self)

    def __invert__(self) -> Expression:
        return Expression("unary", "~", self)

    def __getitem__(self, index: Operand) -> Expression:
        return Expression("index", None, self, index)

    def negated(self) -> Expression:
        return Expression("unary", "!", self)

    def address(self) -> Expression:
        return Expression("unary", "&", self)

    def cast(self, kind: str) -> Expression:
        return Expression("cast", kind, self)

    def choose(self, if_true: Operand, if_false: Operand) -> Expression:
        return Expression("conditional", None, self, if_true, if_false)


class Variable(Expression):
    """A parameter or a local variable of a C type. With `lengths`, it is an array."""

    __slots__ = ("kind", "lengths")

    def __init__(self, kind: str, name: str, lengths: tuple[int, ...] = ()) -> None:
        super().__init__("variable", name)
        self.kind, self.lengths = kind, lengths


def expression(value: Operand) -> Expression:
    if isinstance(value, Expression):
        return value
    return number(value, dtypes.FLOAT32 if isinstance(value, float) else dtypes.INT64)


def number(value: float, dtype: DType) -> Expression:
    return Expression("number", (value, dtype))


def string(text: str | bytes) -> Expression:
    return Expression("string", text.encode() if isinstance(text, str) else text)


def name(text: str) -> Expression:
    return Expression("name", text)


NULL = name("NULL")


def binary(left: Operand, sign: str, right: Operand) -> Expression:
    if isinstance(right, int) and (sign, right) in (("+", 0), ("-", 0), ("*", 1)):
        return expression(left)
    if isinstance(left, int) and sign == "*" and left in (0, 1):
        return expression(right if left else 0)
    return Expression("binary", sign, left, right)


def call(function: Function | str, *args: Operand) -> Expression:
    return Expression("call", function, *args)


def template(text: str, *args: Operand) -> Expression:
    return Expression("template", text, *args)


def listed(kind: str, *elements: Operand) -> Expression:
    return Expression("list", kind, *elements)


def polynomial(terms: list[tuple[int, Expression]], constant: int, layer: bool) -> Expression:
    """An integer sum of multiples.

    With `layer`, its numbers are a layer's sizes and strides, which may become parameters so that
    layers can share the function (see `codegen.merging`).
    """
    coefficients = (*(factor for factor, _ in terms), constant)
    return Expression("polynomial", (coefficients, layer), *(term for _, term in terms))


@dataclass(eq=False, slots=True)
class Declare:
    variable: Variable
    value: Expression | None


@dataclass(eq=False, slots=True)
class Assign:
    target: Expression
    value: Expression


@dataclass(eq=False, slots=True)
class Evaluate:
    """A call, for its effect."""

    value: Expression


@dataclass(eq=False, slots=True)
class Jump:
    keyword: Literal["break", "continue", "return"]
    value: Expression | None = None


@dataclass(eq=False, slots=True)
class Comment:
    text: str


@dataclass(eq=False, slots=True)
class Block:
    """Statements in a scope of their own. A header such as `if` or `case` may take a `value`."""

    header: Literal["", "if", "else", "while", "switch", "case"]
    value: Expression | None = None
    body: list[Statement] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class For:
    """Counts from `start` to just below `end`. `unroll` overrules the C compiler's judgement."""

    counter: Variable
    start: Expression
    end: Expression
    step: Expression
    unroll: bool | None
    body: list[Statement] = field(default_factory=list)


type Statement = Declare | Assign | Evaluate | Jump | Comment | Block | For


@dataclass(eq=False)
class Function:
    """The printer adds a number to `name` where another function has it already."""

    name: str
    returns: str
    parameters: list[Variable]
    body: list[Statement]
    inline: bool = False
    crowded: bool = False  # it needs every register, so its statements are best left in order
    cold: bool = False  # its own time does not matter, so the C compiler need not spend any on it
    intrinsic: Intrinsic | None = None  # takes the place of `body` where its test holds
