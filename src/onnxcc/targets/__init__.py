"""The machines that code is generated for. Each instruction set is one file of tables."""

from onnxcc.targets.catalog import TARGETS, find_target, host, runs_here
from onnxcc.targets.description import Core, InstructionSet, Multiply, Target

# What every build of the generated C is told. There is no fast-math: the only liberty taken with
# floats is to fuse a multiply and an add, and `rounded` marks where that is not allowed.
SEMANTICS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv")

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
