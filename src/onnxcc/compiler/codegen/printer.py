"""The C printer: the one place where the statement IR becomes text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from string import Template
from typing import NamedTuple

from onnxcc.compiler.codegen import stack
from onnxcc.compiler.codegen.text import comment, indented, literal, string
from onnxcc.compiler.ir.syntax import (
    NULL,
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
from onnxcc.targets import Target

# How loosely an expression binds. An operand that is looser than its place allows gets parentheses.
_ATOM, _UNARY, _PRODUCT, _SUM, _COMPARISON, _LOOSE = range(6)
# For each operator: its own level, and the loosest for its left and its right operand. As MISRA C
# asks, operators of different precedence are always kept apart by parentheses.
_BINARY = {
    **dict.fromkeys(("*", "/", "%"), (_PRODUCT, _PRODUCT, _UNARY)),
    **dict.fromkeys(("+", "-"), (_SUM, _SUM, _UNARY)),
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), (_COMPARISON, _UNARY, _UNARY)),
    **dict.fromkeys(("&&", "||"), (_LOOSE, _UNARY, _UNARY)),
    **dict.fromkeys(("&", "|", "<<", ">>"), (_LOOSE, _UNARY, _UNARY)),
}

Constants = Sequence[int | Variable] | None  # what to print for a layer's numbers, in turn
_GIVE_THEIR_ARGUMENT = ("memcpy", "memmove", "memset")
_HOLE = Variable("", "")


class Printed(NamedTuple):
    name: str
    signature: str
    body: str  # with its braces
    inline: bool
    cold: bool
    stack: int  # bytes at most, with those of the functions that it calls


@cache
def resolved(template: str) -> tuple[str, list[str]]:
    """C from a table without its `$` marks, and the helpers that those named."""
    helpers = Template(template).get_identifiers()
    return Template(template).substitute({name: name for name in helpers}), helpers


@dataclass
class Printer:
    """Prints a model's functions, each after those that it calls, and notes the names they use."""

    target: Target
    functions: dict[Function, Printed] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)  # helpers, and functions of the C library
    fragment_stack: int = 0  # the most that any fragment needs
    _uses: dict[str, int] = field(default_factory=dict)

    def define(self, function: Function, constants: Constants = None) -> Printed:
        if function not in self.functions:
            scope = _Scope(self, function.body, constants)
            body = scope.function(function)
            self._uses[function.name] = number = self._uses.get(function.name, 0) + 1
            name = function.name if number == 1 else f"{function.name}_{number}"
            parameters = ", ".join(_declaration(p.kind, p.detail) for p in function.parameters)
            given = sum(stack.value_bytes(self.target, p.kind) for p in function.parameters)
            needed = stack.call_bytes(self.target) + given + scope.stack
            returns = f"CROWDED {function.returns}" if function.crowded else function.returns
            signature = f"{returns} {name}({parameters})"
            self.functions[function] = Printed(
                name, signature, body, function.inline, function.cold, needed
            )
        return self.functions[function]

    def shape(self, function: Function) -> tuple[str, list[int]]:
        """A function's body with holes in the place of a layer's numbers, and those numbers."""
        scope = _Scope(self, function.body, [])
        return scope.function(function), scope.numbers

    def fragment(self, statements: list[Statement]) -> str:
        """For a place inside a function of the fixed C."""
        lines: list[str] = []
        scope = _Scope(self, statements, None)
        scope.statements(statements, "    ", lines)
        self.fragment_stack = max(self.fragment_stack, scope.stack)
        return "\n".join(lines)


def _declaration(kind: str, name: str, constant: bool = False) -> str:
    if kind.endswith("*"):
        return f"{kind}const {name}" if constant else kind + name
    return f"const {kind} {name}" if constant else f"{kind} {name}"


def _is_pointer(node: Expression) -> bool:
    """Whether it evidently is one."""
    if isinstance(node, Variable):
        return node.kind.endswith("*") or bool(node.lengths)
    if node.op == "binary":
        return node.detail == "+" and _is_pointer(node.args[0])
    return node.op == "cast" and node.detail.endswith("*")


def _as_test(node: Expression) -> Expression:
    """A condition as a comparison, if it is a number or a pointer."""
    if node.op in ("variable", "call", "index", "cast"):
        return node.ne(NULL if _is_pointer(node) else 0)
    return node


class _Scope:
    """One function. Kernels compute values ahead, and those that go unused are left out here."""

    def __init__(self, printer: Printer, body: Sequence[Statement], constants: Constants) -> None:
        self._printer, self._constants = printer, constants
        self.names: dict[Expression, str] = {}
        self.numbers: list[int] = []
        self.read: set[Expression] = {c for c in constants or () if isinstance(c, Variable)}
        self._assigned: set[Expression] = set()
        self._in_scope = self._frame = self._deepest_call = 0  # bytes of the stack
        self._scan(body)

    @property
    def stack(self) -> int:
        return self._frame + self._deepest_call

    def _make_room(self, kind: str, *lengths: int) -> None:
        self._in_scope += stack.value_bytes(self._printer.target, kind, *lengths)
        self._frame = max(self._frame, self._in_scope)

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
        if function.intrinsic:
            condition, faster = function.intrinsic
            assert isinstance(faster, str)
            lines = [f"#if {condition}", f"{indented(faster)}#else", *lines, "#endif"]
        return "\n".join(["{", *lines, "}\n"])

    def _new_name(self, variable: Variable) -> str:
        self._make_room(variable.kind, *variable.lengths)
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
                ignored = "(void)" * (statement.value.detail in _GIVE_THEIR_ARGUMENT)
                lines.append(f"{indent}{ignored}{self.text(statement.value)};")
            elif isinstance(statement, Jump):
                value = f" {self.text(statement.value)}" if statement.value else ""
                lines.append(f"{indent}{statement.keyword}{value};")
            elif isinstance(statement, Comment):
                lines.append(indent + comment(statement.text))
            else:
                outside = self._in_scope
                lines += (indent + line for line in self._header(statement))
                self.statements(statement.body, indent + "    ", lines)
                if isinstance(statement, Block) and statement.header == "switch":
                    lines += (f"{indent}    default:", f"{indent}        break;")
                self._in_scope = outside
                lines.append(indent + "}")

    def _declare(self, variable: Variable, value: Expression | None) -> str:
        initial = f" = {self.text(value)}" if value else ""
        name, constant = self._new_name(variable), bool(value) and variable not in self._assigned
        constant = constant and not variable.kind.startswith("static const ")
        lengths = "".join(f"[{length}]" for length in variable.lengths)
        idle = "" if variable in self.read else f" (void){name};"
        return f"{_declaration(variable.kind, name, constant)}{lengths}{initial};{idle}"

    def _assign(self, target: Expression, value: Expression) -> str:
        adds = value.op == "binary" and value.detail == "+" and value.args[0] is target
        if adds and not _is_pointer(target):
            return f"{self.text(target)} += {self.text(value.args[1])};"
        return f"{self.text(target)} = {self.text(value)};"

    def _header(self, statement: Block | For) -> list[str]:
        if isinstance(statement, For):
            start, end = self.text(statement.start), self.text(statement.end, _UNARY)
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
        tests = statement.header in ("if", "while")
        value = self.text(_as_test(statement.value) if tests else statement.value)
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
                return self._binary(node)
            case "call":
                if isinstance(detail, Function):
                    callee = self._printer.define(detail)
                    detail, self._deepest_call = callee.name, max(self._deepest_call, callee.stack)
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
                return "{} ? {} : {}".format(*(self.text(arg, _UNARY) for arg in args)), _LOOSE
            case "list":
                self._make_room(detail, *[len(args)] * detail.endswith("[]"))
                return f"({detail}){{{', '.join(map(self.text, args))}}}", _UNARY
            case "initializer":
                return f"{{{', '.join(map(self.text, args))}}}", _ATOM
            case "string":
                return string(detail), _ATOM
        return detail, _ATOM

    def _binary(self, node: Expression) -> tuple[str, int]:
        sign, (level, left, right) = node.detail, _BINARY[node.detail]
        if sign == "+" and _is_pointer(node):  # MISRA C prefers &p[k] to p + k
            pointer, offset = self.text(node.args[0], _ATOM), self.text(node.args[1])
            return (pointer, _ATOM) if offset == "0" else (f"&{pointer}[{offset}]", _UNARY)
        first, first_level = self._operand(node.args[0])
        second = self.text(node.args[1], right)
        if (sign, second) == ("+", "0"):
            return first, first_level
        plain = first_level <= _UNARY or first_level == left
        return f"{first if plain else f'({first})'} {sign} {second}", level

    def _operand(self, node: Expression) -> tuple[str, int]:
        return (self.names[node], _ATOM) if node.op == "variable" else self._expression(node)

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
            return self._operand(term)
        text = ""
        for factor, term in terms:
            negative = isinstance(factor, int) and factor < 0
            number = (
                literal(abs(factor)) if isinstance(factor, int) else self.names.get(factor, "#")
            )
            part = number
            if term is not None and number == "1":
                part = self.text(term, _UNARY)
            elif term is not None:
                part = f"{number} * {self.text(term, _PRODUCT)}"
                part = f"({part})" if len(terms) > 1 else part
            text += (
                (" - " if negative else " + ") + part if text else "-" + part if negative else part
            )
        if len(terms) > 1 or text.startswith("-"):
            return text, _SUM
        return text or "0", _PRODUCT if terms and terms[0][1] else _ATOM
