"""The C printer: the one place where the statement IR becomes text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from string import Template
from typing import NamedTuple

from onnxcc.compiler.codegen.text import comment, literal, string
from onnxcc.compiler.ir.syntax import (
    Assign,
    Block,
    Comment,
    Declare,
    Evaluate,
    Expression,
    For,
    Function,
    Jump,
    Statement,
    Variable,
)

# How loosely an expression binds. An operand that is looser than its place allows gets parentheses.
_ATOM, _UNARY, _PRODUCT, _SUM, _COMPARISON, _LOOSE = range(6)
# For each operator: its own level, and the loosest for its left and its right operand. Where C
# needs no parentheses but compilers ask for them, the table asks too.
_BINARY = {
    **dict.fromkeys(("*", "/", "%"), (_PRODUCT, _PRODUCT, _UNARY)),
    **dict.fromkeys(("+", "-"), (_SUM, _SUM, _PRODUCT)),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), (_COMPARISON, _SUM, _SUM)),
    **dict.fromkeys(("&&", "||"), (_LOOSE, _COMPARISON, _COMPARISON)),
    **dict.fromkeys(("&", "|", "<<", ">>"), (_LOOSE, _UNARY, _UNARY)),
}

Constants = Sequence[int | Variable] | None  # what to print for a layer's numbers, in turn
_HOLE = Variable("", "")


class Printed(NamedTuple):
    name: str
    signature: str
    body: str  # with its braces
    inline: bool
    cold: bool


@cache
def resolved(template: str) -> tuple[str, list[str]]:
    """C from a table without its `$` marks, and the helpers that those named."""
    helpers = Template(template).get_identifiers()
    return Template(template).substitute({name: name for name in helpers}), helpers


@dataclass
class Printer:
    """Prints a model's functions, each after those that it calls, and notes the names they use."""

    functions: dict[Function, Printed] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)  # helpers, and functions of the C library
    _uses: dict[str, int] = field(default_factory=dict)

    def define(self, function: Function, constants: Constants = None) -> Printed:
        if function not in self.functions:
            scope = _Scope(self, function.body, constants)
            body = scope.function(function)
            self._uses[function.name] = number = self._uses.get(function.name, 0) + 1
            name = function.name if number == 1 else f"{function.name}_{number}"
            parameters = ", ".join(_declaration(p.kind, p.detail) for p in function.parameters)
            signature = f"{function.returns} {name}({parameters})"
            self.functions[function] = Printed(
                name, signature, body, function.inline, function.cold
            )
        return self.functions[function]

    def shape(self, function: Function) -> tuple[str, list[int]]:
        """A function's body with holes in the place of a layer's numbers, and those numbers."""
        scope = _Scope(self, function.body, [])
        return scope.function(function), scope.numbers

    def fragment(self, statements: list[Statement]) -> str:
        """For a place inside a function of the fixed C."""
        lines: list[str] = []
        _Scope(self, statements, None).statements(statements, "    ", lines)
        return "\n".join(lines)


def _declaration(kind: str, name: str, constant: bool = False) -> str:
    if kind.endswith("*"):
        return f"{kind}const {name}" if constant else kind + name
    return f"const {kind} {name}" if constant else f"{kind} {name}"


class _Scope:
    """One function. Kernels compute values ahead, and those that go unused are left out here."""

    def __init__(self, printer: Printer, body: Sequence[Statement], constants: Constants) -> None:
        self._printer, self._constants = printer, constants
        self.names: dict[Expression, str] = {}
        self.numbers: list[int] = []
        self.read: set[Expression] = {c for c in constants or () if isinstance(c, Variable)}
        self._assigned: set[Expression] = set()
        self._scan(body)

    def _scan(self, statements: Sequence[Statement]) -> None:
        """Backwards, so that a variable's uses are known when its declaration is reached."""
        for statement in reversed(statements):
            if isinstance(statement, Declare):
                if statement.variable in self.read or statement.variable in self._assigned:
                    self._note(statement.value)
            elif isinstance(statement, Assign):
                target = statement.target
                while target.op == "index":
                    self._note(target.args[1])
                    target = target.args[0]
                if isinstance(target, Variable) and (
                    target is statement.target or "*" not in target.kind
                ):
                    self._assigned.add(target)
                else:
                    self._note(target)
                self._note(statement.value)
            elif isinstance(statement, For):
                self._scan(statement.body)
                self._note(statement.start, statement.end, statement.step)
            elif not isinstance(statement, Comment):
                self._scan(statement.body if isinstance(statement, Block) else ())
                self._note(statement.value)

    def _note(self, *values: Expression | None) -> None:
        pending = list(filter(None, values))
        while pending:
            node = pending.pop()
            if node.op == "variable":
                self.read.add(node)
            elif node.op == "unary" and node.detail == "&":
                self._assigned.add(node.args[0])
            pending += node.args

    def _constant(self, number: int) -> int | Variable:
        if self._constants is None:
            return number
        self.numbers.append(number)
        return self._constants[len(self.numbers) - 1] if self._constants else _HOLE

    def function(self, function: Function) -> str:
        self.names.update((parameter, parameter.detail) for parameter in function.parameters)
        lines = [f"    (void){p.detail};" for p in function.parameters if p not in self.read]
        self.statements(function.body, "    ", lines)
        return "\n".join(["{", *lines, "}\n"])

    def _new_name(self, variable: Variable) -> str:
        self.names[variable] = name = f"{variable.detail}{len(self.names)}"
        return name

    def statements(self, statements: Iterable[Statement], indent: str, lines: list[str]) -> None:
        for statement in statements:
            if isinstance(statement, Declare):
                if statement.variable in self.read or statement.variable in self._assigned:
                    lines.append(indent + self._declare(statement.variable, statement.value))
            elif isinstance(statement, Assign):
                lines.append(indent + self._assign(statement.target, statement.value))
            elif isinstance(statement, Evaluate):
                lines.append(f"{indent}{self.text(statement.value)};")
            elif isinstance(statement, Jump):
                value = f" {self.text(statement.value)}" if statement.value else ""
                lines.append(f"{indent}{statement.keyword}{value};")
            elif isinstance(statement, Comment):
                lines.append(indent + comment(statement.text))
            else:
                lines += (indent + line for line in self._header(statement))
                self.statements(statement.body, indent + "    ", lines)
                lines.append(indent + "}")

    def _declare(self, variable: Variable, value: Expression | None) -> str:
        initial = f" = {self.text(value)}" if value else ""
        name, constant = self._new_name(variable), bool(value) and variable not in self._assigned
        constant = constant and not variable.kind.startswith("static const ")
        lengths = "".join(f"[{length}]" for length in variable.lengths)
        idle = "" if variable in self.read else f" (void){name};"
        return f"{_declaration(variable.kind, name, constant)}{lengths}{initial};{idle}"

    def _assign(self, target: Expression, value: Expression) -> str:
        if value.op == "binary" and value.detail == "+" and value.args[0] is target:
            return f"{self.text(target)} += {self.text(value.args[1])};"
        return f"{self.text(target)} = {self.text(value)};"

    def _header(self, statement: Block | For) -> list[str]:
        if isinstance(statement, For):
            start, end = self.text(statement.start), self.text(statement.end, _SUM)
            step, name = self.text(statement.step), self._new_name(statement.counter)
            advance = f"{name}++" if step == "1" else f"{name} += {step}"
            header = (
                f"for ({statement.counter.kind} {name} = {start}; {name} < {end}; {advance}) {{"
            )
            return (
                [header]
                if statement.unroll is None
                else [("NO_UNROLL", "UNROLL")[statement.unroll], header]
            )
        if statement.value is None:
            return [f"{statement.header} {{".lstrip()]
        value = self.text(statement.value)
        return [
            f"case {value}: {{"
            if statement.header == "case"
            else f"{statement.header} ({value}) {{"
        ]

    def text(self, node: Expression, loosest: int = _LOOSE) -> str:
        if node.op == "variable":
            return self.names[node]
        text, level = self._expression(node)
        return text if level <= loosest else f"({text})"

    def _expression(self, node: Expression) -> tuple[str, int]:
        args, detail = node.args, node.detail
        match node.op:
            case "polynomial":
                return self._polynomial(node)
            case "binary":
                level, left, right = _BINARY[detail]
                first, second = self.text(args[0], left), self.text(args[1], right)
                return (
                    (first, left)
                    if (detail, second) == ("+", "0")
                    else (f"{first} {detail} {second}", level)
                )
            case "call":
                if isinstance(detail, Function):
                    detail = self._printer.define(detail).name
                else:
                    self._printer.called.add(detail)
                return f"{detail}({', '.join(map(self.text, args))})", _ATOM
            case "number":
                return literal(*detail), _ATOM
            case "template":
                text, helpers = resolved(detail)
                self._printer.called.update(helpers)
                return text.format(*(self.text(arg, _ATOM) for arg in args)), _LOOSE
            case "index":
                return f"{self.text(args[0], _ATOM)}[{self.text(args[1])}]", _ATOM
            case "cast":
                return f"({detail}){self.text(args[0], _UNARY)}", _UNARY
            case "unary":
                return detail + self.text(args[0], _ATOM), _UNARY
            case "conditional":
                return "{} ? {} : {}".format(*(self.text(arg, _COMPARISON) for arg in args)), _LOOSE
            case "list":
                return f"({detail}){{{', '.join(map(self.text, args))}}}", _UNARY
            case "initializer":
                return f"{{{', '.join(map(self.text, args))}}}", _ATOM
            case "string":
                return string(detail), _ATOM
        return detail, _ATOM

    def _polynomial(self, node: Expression) -> tuple[str, int]:
        """A factor of one is part of the code's shape, and no layer's number."""
        (*factors, constant), layer = node.detail
        terms: list[tuple[int | Variable, Expression | None]] = [
            (self._constant(factor) if layer and abs(factor) != 1 else factor, term)
            for factor, term in zip(factors, node.args)
        ]
        terms.append((self._constant(constant) if layer else constant, None))
        terms = [(factor, term) for factor, term in terms if factor != 0]
        if len(terms) == 1 and terms[0][0] == 1 and (term := terms[0][1]):
            return (self.names[term], _ATOM) if term.op == "variable" else self._expression(term)
        text = ""
        for factor, term in terms:
            negative = isinstance(factor, int) and factor < 0
            number = (
                literal(abs(factor)) if isinstance(factor, int) else self.names.get(factor, "#")
            )
            part = number if term is None else self.text(term, _PRODUCT)
            part = part if term is None or number == "1" else f"{number} * {part}"
            text += (
                (" - " if negative else " + ") + part if text else "-" + part if negative else part
            )
        single = len(terms) < 2 and not text.startswith("-")
        return text or "0", _SUM if not single else _PRODUCT if terms and terms[0][1] else _ATOM
