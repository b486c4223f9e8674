"""The start of a plug-in for the operators that a model lacks."""

from __future__ import annotations

import json
import keyword
from collections.abc import Sequence

import onnx_ir as ir

_MOST = 3  # operators; a longer skeleton would bury the list of them
_NAMED_INPUTS = 8


def skeleton(nodes: Sequence[ir.Node]) -> str:
    """Python that runs as it is, with a function to fill in for each kind of node."""
    kinds: dict[tuple[str, str], list[ir.Node]] = {}
    for node in nodes:
        kinds.setdefault((node.domain, node.op_type), []).append(node)
    lines = ["from onnxcc.custom import Operators", "", "operators = Operators()"]
    for (domain, name), group in list(kinds.items())[:_MOST]:
        where = f", domain={_literal(domain)}" if domain else ""
        outputs = max(len(node.outputs) for node in group)
        results = "an array" if outputs == 1 else f"a tuple of {outputs} arrays"
        function = name.lower() if _is_name(name.lower()) else "compute"
        lines += [
            "",
            f"@operators.numpy({_literal(name)}{where})",
            f"def {function}({', '.join(_parameters(group))}):",
            f"    raise NotImplementedError  # return {results}",
        ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text) if text.isascii() else ascii(text)


def _is_name(text: str) -> bool:
    taken = keyword.iskeyword(text) or text in ("operators", "outputs", "inputs", "attributes")
    return text.isascii() and text.isidentifier() and not taken


def _parameters(nodes: Sequence[ir.Node]) -> list[str]:
    count = max(len(node.inputs) for node in nodes)
    needed = min([*node.inputs, None].index(None) for node in nodes)
    inputs = [f"input_{k}" for k in range(count)]
    parameters = [name + "=None" * (k >= needed) for k, name in enumerate(inputs)]
    if count > _NAMED_INPUTS:
        parameters = ["*inputs"]
    names = list(dict.fromkeys(name for node in nodes for name in node.attributes))
    plain = [name for name in names if _is_name(name) and name not in inputs]
    if plain and count <= _NAMED_INPUTS:
        parameters.append("*")
    parameters += [name + "=None" * any(name not in n.attributes for n in nodes) for name in plain]
    return parameters + ["**attributes"] * (len(plain) < len(names))
