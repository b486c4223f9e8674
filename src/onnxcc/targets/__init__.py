"""The machines that code is generated for. Each instruction set is one file of tables."""

from onnxcc.targets.catalog import TARGETS, find_target, host, runs_here
from onnxcc.targets.description import SEMANTICS, Core, InstructionSet, Multiply, Target

__all__ = [
    "SEMANTICS",
    "TARGETS",
    "Core",
    "InstructionSet",
    "Multiply",
    "Target",
    "find_target",
    "host",
    "runs_here",
]
