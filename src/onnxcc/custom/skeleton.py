"""Generates a plug-in template for a model's unsupported operators."""

import json
import keyword
from collections.abc import Sequence

import onnx_ir as ir

_MOST = 3  # operators in a template; more would bury the error message
_NAMED_INPUTS = 8


def skeleton(nodes: Sequence[ir.Node]) -> str:
    """Runnable Python source, with a function to fill in for each operator."""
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
    parameters = [name if k < needed else f"{name}=None" for k, name in enumerate(inputs)]
    if count > _NAMED_INPUTS:
        parameters = ["*inputs"]
    names = list(dict.fromkeys(name for node in nodes for name in node.attributes))
    plain = [name for name in names if _is_name(name) and name not in inputs]
    if plain and count <= _NAMED_INPUTS:
        parameters.append("*")
    parameters += [x if all(x in n.attributes for n in nodes) else f"{x}=None" for x in plain]
    return parameters if plain == names else [*parameters, "**attributes"]
