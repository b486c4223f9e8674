"""The records that describe a machine: its instruction set, and the costs of its core.

Element types are given by their names, so that a cached start imports no package for them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from onnxcc.targets.integer_units import IntegerUnit
from onnxcc.targets.intrinsics import Intrinsics

KB = 1024

# What every build of the generated C is told. There is no fast-math: the only liberty taken with
# floats is to fuse a multiply and an add, and `rounded` marks where that is not allowed.
_FLOAT_SEMANTICS = ("-ffp-contract=fast", "-fno-math-errno")
SEMANTICS = (*_FLOAT_SEMANTICS, "-fno-strict-aliasing", "-fwrapv")

type Goal = Literal["speed", "memory"]
type Precision = Literal["f32", "half", "bf16"]


@dataclass(frozen=True)
class Multiply:
    """One way for a GEMM micro-kernel to multiply and accumulate.

    Operands are read a 32-bit word at a time. A word holds one float32, or the two or four narrow
    values that one instruction multiplies and adds up. In `step`, {0} is the vector of sums, {1}
    a vector of weights and {2} the first element of the word to broadcast. With `by_lane`, {2}
    is a vector of a row's words, of which the step takes the one in {lane}.
    """

    left: str | None  # of the activations; None takes signed and unsigned bytes as they come
    right: str  # of the weights
    step: str
    instructions: float = 1  # for each word, in units of one float multiply-add
    paired: bool = False  # by Winograd's inner product, which has a micro-kernel of its own
    by_lane: bool = False
    lanewise: str = ""  # a step in which {2} has a word of its own for each lane of the sums
    pair_order: tuple[int, ...] = ()  # of the 16-bit parts of a vector of weights, if unusual
    # A step may have stages, between semicolons. {3} is then the last one's result, of this C type.
    intermediate: str = ""
    temporaries: int = 0  # registers
    halves: bool = False  # each lane of the sums is two of 16 bits, which are added at the end


def dot_product(left: str | None, right: str, instructions: float = 1) -> Multiply:
    """The form that calls the helper `vdot_LEFT`."""
    return Multiply(left, right, "$vdot_{left}({0}, $vword(&{2}), {1})", instructions)


def by_codes(
    step: str, right: str = "uint8", bits: tuple[int, ...] = (4, 8)
) -> dict[str, Multiply]:
    """The forms for weights' codes of at most so many bits. Their {2} is a word in every lane."""
    return {f"{n}-bit codes": Multiply("int8", right, step, halves=8 not in bits) for n in bits}


# The forms that any instruction set has, by what they are for.
PORTABLE_MULTIPLIES = {
    "f32": Multiply("float32", "float32", "{0} + {1} * {2}"),
    "int8": dot_product(None, "int8", instructions=4),
}

# The C vector types, each with the type of its elements and its share of a register. The narrow
# ones hold as many elements as `vf` does.
VECTOR_TYPES = {
    "vf": ("float", 1),
    "vi": ("int32_t", 1),
    "vu": ("uint32_t", 1),
    **{f"v{u}int{bits}": (f"{u}int{bits}_t", bits / 32) for u in ("", "u") for bits in (8, 16)},
}


@dataclass(frozen=True)
class Extension:
    """What may follow an instruction set's name after a plus."""

    cpuinfo: str  # its word in /proc/cpuinfo
    feature: str = ""  # under LLVM's name; without one it only tunes, and the code runs anywhere
    flag: str = ""  # one that starts with a plus is appended to the set's `architecture`
    multiplies: Mapping[str, Multiply] = field(default_factory=dict)
    lookup_cost: int | None = None


class Board(NamedTuple):
    """A machine that QEMU emulates, with the address and the size of each of its memories."""

    name: str
    code: tuple[int, int]
    constants: tuple[int, int]
    ram: tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class InstructionSet:
    name: str
    machine: str  # as `platform.machine()` spells it; empty where the code runs anywhere
    vector_bytes: int  # 4 where there are no vectors
    registers: int  # vector registers, or else floating-point ones
    triple: str = "native-linux-gnu"  # for `zig cc -target`
    cpu: str = "baseline"  # for `zig cc -mcpu`
    flags: tuple[str, ...] = ()  # for GCC and Clang
    architecture: str = ""  # the flag to which extensions are appended
    preamble: str = ""  # C that comes before the helpers
    cross_compiler: str = ""  # GCC's name on another kind of machine
    features: tuple[str, ...] = ()  # what the processor must have, under NumPy's names
    bare: bool = False  # there is no operating system, and so no threads and no heap
    board: Board | None = None  # where the programs of a bare export run
    integer_unit: IntegerUnit | None = None  # with one, quantized layers use no floats
    vector_types: Mapping[str, tuple[str, float]] = field(default_factory=VECTOR_TYPES.copy)
    multiplies: Mapping[str, Multiply] = field(default_factory=PORTABLE_MULTIPLIES.copy)
    intrinsics: Intrinsics = field(default_factory=dict)
    helpers: Mapping[str, str] = field(default_factory=dict)  # by signature, with no portable form
    lookup_cost: float = 12  # operations that take as long as a vector's lookups in a byte table
    # Whether exp and the like wait for each of their steps, and a division is as dear as they are.
    slow_functions: bool = False
    extensions: Mapping[str, Extension] = field(default_factory=dict)
    enabled: frozenset[str] = frozenset()  # of those

    @property
    def has_float16(self) -> bool:
        """Whether its 16-bit arithmetic is in floats, and not in integers."""
        return "half" in self.multiplies and self.multiplies["half"].left == "float16"

    def has_helper(self, name: str) -> bool:
        return any(f" {name}(" in signature for signature in self.helpers)

    @property
    def has_threads(self) -> bool:
        """Whether its machines are known to have POSIX threads."""
        return bool(self.machine) and not self.bare

    @property
    def is_strict_c(self) -> bool:
        """Whether its code keeps to C99's rules on overflow and aliasing."""
        return not self.has_threads

    @property
    def semantics(self) -> tuple[str, ...]:
        return _FLOAT_SEMANTICS if self.is_strict_c else SEMANTICS

    def extended(self, names: frozenset[str]) -> InstructionSet:
        result = self
        for name in sorted(names - self.enabled):
            extension, flags = self.extensions[name], result.flags
            if extension.flag.startswith("+"):
                first, *others = flags if result.enabled else (self.architecture, *flags)
                flags = (first + extension.flag, *others)
            else:
                flags = (*flags, *extension.flag.split())
            result = replace(
                result,
                name=f"{result.name}+{name}",
                enabled=result.enabled | {name},
                cpu=f"{result.cpu}+{extension.feature}" if extension.feature else result.cpu,
                flags=flags,
                multiplies={**result.multiplies, **extension.multiplies},
                lookup_cost=extension.lookup_cost or result.lookup_cost,
            )
        return result

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Core:
    """What the cost models know of a processor core. Sizes are in bytes, and times in cycles."""

    l1: int = 32 * KB
    l2: int = 512 * KB
    l3: int = 16 * KB * KB
    line: int = 64
    cached: bool = True  # if not, data is neither blocked, padded nor prefetched for a cache
    streams: bool = False  # whether runs of layers go band by band, to stay in the last cache
    in_order: bool = False  # whether an instruction that waits holds up those behind it
    multiplies_per_cycle: float = 2  # vector multiply-adds
    loads_per_cycle: float = 2
    multiply_latency: float = 4
    # Bytes a cycle, from the last-level cache and from memory while multiplying, and at best.
    l3_bandwidth: float = 16
    memory_bandwidth: float = 10
    peak_bandwidth: float = 24
    # The least work for each thread that pays for waking it, and for using one that is awake.
    wake_cycles: int = 12_000
    share_cycles: int = 2_000


@dataclass(frozen=True, eq=False)
class Target:
    """A machine, and what to optimise for on it."""

    isa: InstructionSet
    core: Core
    optimize: Goal = "speed"
    precision: Precision = "f32"

    @property
    def name(self) -> str:
        return self.isa.name

    @property
    def lanes(self) -> int:
        """The float32 values in a vector."""
        return self.isa.vector_bytes // 4

    @cached_property
    def in_float32(self) -> Target:
        return replace(self, precision="f32")

    @property
    def saves_memory(self) -> bool:
        """Whether small weights and a small arena count for more than speed."""
        return self.optimize == "memory"

    @property
    def blocking_bytes(self) -> int:
        """The cache that kernels size their blocks for. Larger blocks take more scratch."""
        return min(self.core.l1, self.core.l2) if self.saves_memory else self.core.l2
