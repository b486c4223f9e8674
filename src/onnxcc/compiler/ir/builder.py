"""Builds the statements of one function."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from onnxcc.compiler.ir.syntax import (
    INDEX,
    OFFSET,
    Assign,
    Block,
    Declare,
    Evaluate,
    Expression,
    For,
    Function,
    Jump,
    Operand,
    Statement,
    Variable,
    call,
    expression,
)
from onnxcc.targets import Target


class Library:
    """The functions that a model's steps share, such as micro-kernels."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.sources: dict[str, None] = {}  # the C of users' operators, in order
        # Of the index expressions so far, where it decides between 32 and 64 bits for them all.
        self.largest_index = 0 if target.isa.integer_unit else math.inf
        self._functions: dict[Hashable, Function] = {}

    def function(self, make: Callable[..., Function], *parameters: Hashable) -> Function:
        """What `make(self, *parameters)` builds, which it is asked to do only once."""
        if (key := (make, parameters)) not in self._functions:
            self._functions[key] = make(self, *parameters)
        return self._functions[key]


class Builder:
    """Statements go into the innermost block that a `with` has opened."""

    def __init__(self, library: Library) -> None:
        self.library, self.target = library, library.target
        self.known: dict[Hashable, Any] = {}  # what the open blocks have computed
        self.parameters: list[Variable] = []
        self.statements: list[Statement] = []

    def parameter(self, kind: str, name: str) -> Variable:
        self.parameters.append(Variable(kind, name))
        return self.parameters[-1]

    def indices(self, *names: str) -> list[Variable]:
        """Integer parameters."""
        return [self.parameter(INDEX, name) for name in names]

    def offsets(self, *names: str) -> list[Variable]:
        """Integer parameters that count within one buffer."""
        return [self.parameter(OFFSET, name) for name in names]

    def function(
        self, name: str, returns: str = "void", inline: bool = False, crowded: bool = False
    ) -> Function:
        crowded &= self.target.lanes > 1
        return Function(name, returns, self.parameters, self.statements, inline, crowded)

    def declare(self, kind: str, name: str, value: Operand | None = None) -> Variable:
        """A variable. It is left out of the C if nothing uses it, so `value` has no effects."""
        variable = Variable(kind, name)
        self.statements.append(Declare(variable, None if value is None else expression(value)))
        return variable

    def array(self, kind: str, name: str, *lengths: int) -> Variable:
        variable = Variable(kind, name, lengths)
        self.statements.append(Declare(variable, None))
        return variable

    def table(self, kind: str, name: str, values: Iterable[Operand]) -> Variable:
        """An array of constants, which takes no room on the stack."""
        elements = Expression("initializer", None, *values)
        variable = Variable(f"static const {kind}", name, (len(elements.args),))
        self.statements.append(Declare(variable, elements))
        return variable

    def assign(self, target: Expression, value: Operand) -> None:
        self.statements.append(Assign(target, expression(value)))

    def add(self, target: Expression, value: Operand) -> None:
        self.assign(target, target + value)

    def call(self, function: Function | str, *args: Operand) -> None:
        self.statements.append(Evaluate(call(function, *args)))

    def jump(
        self, keyword: Literal["break", "continue", "return"], value: Operand | None = None
    ) -> None:
        self.statements.append(Jump(keyword, None if value is None else expression(value)))

    @contextmanager
    def inside(self, statement: Block | For) -> Iterator[None]:
        self.statements.append(statement)
        outer = self.statements, self.known
        self.statements, self.known = statement.body, dict(self.known)
        yield
        self.statements, self.known = outer

    def block(self) -> AbstractContextManager[None]:
        return self.inside(Block(""))

    def when(self, condition: Expression) -> AbstractContextManager[None]:
        return self.inside(Block("if", condition))

    def otherwise(self) -> AbstractContextManager[None]:
        return self.inside(Block("else"))

    def repeat_while(self, condition: Operand) -> AbstractContextManager[None]:
        return self.inside(Block("while", expression(condition)))

    @contextmanager
    def range(
        self,
        name: str,
        start: Operand,
        end: Operand,
        step: Operand = 1,
        unroll: bool | None = False,
        kind: str = INDEX,
    ) -> Iterator[Variable]:
        counter = Variable(kind, name)
        with self.inside(
            For(counter, expression(start), expression(end), expression(step), unroll)
        ):
            yield counter
