"""The list of operators that compile, drawn from the registry and from ONNX's schemas."""

import itertools
from dataclasses import dataclass
from typing import Any, Literal

import onnx

from onnxcc.base.limits import FIRST_OPSET, LAST_OPSET
from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.frontend.ops.refusals import Refusal


@dataclass(frozen=True, order=True)
class Entry:
    """An operator. `versions` are the opsets in which it appeared or changed."""

    domain: str
    name: str
    versions: tuple[int, ...]
    source: Literal["definition", "function"]


def has_body(schema: Any) -> bool:
    """Whether ONNX defines the operator as a function. `Any`, as its type stubs lack the fields."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def _since_first_opset(versions: list[int]) -> tuple[int, ...]:
    oldest = max((version for version in versions if version <= FIRST_OPSET), default=0)
    return tuple(sorted(version for version in versions if version >= oldest))


def supported(registry: Registry = BUILT_IN) -> list[Entry]:
    """Every operator that compiles, by domain and name."""
    schemas: dict[tuple[str, str], list[onnx.defs.OpSchema]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.since_version <= LAST_OPSET:
            schemas.setdefault((schema.domain, schema.name), []).append(schema)
    defined = {(d.domain, d.name): d for d in registry}
    entries = []
    for key, definition in defined.items():
        if not isinstance(definition.function, Refusal):
            versions = [s.since_version for s in schemas.get(key, [])] or [definition.since]
            entries.append(Entry(*key, _since_first_opset(versions), "definition"))
    for key in schemas.keys() - defined.keys():
        if versions := [s.since_version for s in schemas[key] if has_body(s)]:
            entries.append(Entry(*key, _since_first_opset(versions), "function"))
    return sorted(entries)


def refused(registry: Registry = BUILT_IN) -> dict[str, list[str]]:
    """The names of the operators that are out of scope, by the reason given."""
    names: dict[str, list[str]] = {}
    for definition in registry:
        if isinstance(definition.function, Refusal):
            qualified = f"{definition.domain}.{definition.name}".lstrip(".")
            names.setdefault(definition.function.reason, []).append(qualified)
    return names


def markdown() -> str:
    """The text of docs/operators.md."""
    lines = [
        "# Operators",
        "",
        "This page is generated from the registry. [Operator behaviour](semantics.md) has the",
        "types, the limits and the cases that ONNX leaves open.",
        "",
        "The versions are the opsets in which an operator appeared or changed, from the one in",
        f"force at opset {FIRST_OPSET}. An operator is compiled from onnxcc's own definition, or",
        "from the function that ONNX gives for it.",
    ]
    for domain, entries in itertools.groupby(supported(), lambda entry: entry.domain):
        lines += [
            "",
            f"## {domain or 'ai.onnx'}",
            "",
            "| Operator | Versions | From |",
            "|---|---|---|",
        ]
        lines += [f"| {e.name} | {', '.join(map(str, e.versions))} | {e.source} |" for e in entries]
    lines += ["", "## Refused", "", "| Operators | Message |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {reason} |" for reason, names in refused().items()]
    return "\n".join(lines) + "\n"
