"""The left operand of a micro-kernel: where its rows lie, and the C that walks along them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from onnxcc.emit import Buffer, Function
from onnxcc.emit.ctext import block, loop
from onnxcc.symbolic import Dim

# Given the C for each row's element, the C for one step along the depth.
Step = Callable[[Callable[[int], str]], list[str]]


@dataclass(frozen=True)
class Rows:
    """`count` rows, which is at most `most`, of `depth` elements side by side."""

    buffer: Buffer
    offset: Dim
    count: Dim
    most: int
    stride: Dim
    depth: Dim

    parameters: ClassVar[str] = "int64_t a_row"
    highest: ClassVar[int] = 8  # a tile's rows, each of which has its address in a register
    whole_tiles: ClassVar[bool] = False  # if so, rows and sums need room for the excess
    converted: ClassVar[bool] = False  # to the form that the arithmetic takes

    @property
    def variety(self) -> object:
        """All that the text of a micro-kernel takes from here."""
        return None

    def fetch_next(self, first: Dim, count: Dim) -> None:
        """Start to fetch what the next block's rows, in the place of some of these, are made of."""

    def followed(self, condition: str) -> Rows:
        """These rows, in a product after which the next are wanted if some C holds."""
        return self

    def arguments(self, out: Function, first: Dim) -> list[str]:
        """The rows from `first` on: a pointer for `a`, and the `parameters`."""
        return [out.pointer(self.buffer, self.offset + first * self.stride), out.dim(self.stride)]

    def sweep(self, height: int, group: int, step: Step, fetch: list[str]) -> list[str]:
        """C that takes every step for the tile at `row`. `fetch` goes with each, if that pays."""
        starts = [f"const left *a{r} = a + (row + {r}) * a_row;" for r in range(height)]
        return starts + _along("0", group, step, fetch)


def _along(first: str, group: int, step: Step, fetch: list[str]) -> list[str]:
    steps = f"int64_t k = {first}, end = k + depth; k < end; k += {group}"
    return loop(steps, fetch + step(lambda r: f"a{r}[k]"))


@dataclass(frozen=True)
class Strips(Rows):
    """Rows that overlap. Each is `runs` runs, `pitch` apart, of the elements at `taps`."""

    runs: int
    pitch: int
    taps: tuple[int, ...]
    fetch: Callable[[Dim, Dim], None]

    highest = 16
    whole_tiles = True

    @property
    def variety(self) -> object:
        return self.stride, self.runs, self.pitch, self.taps

    def fetch_next(self, first: Dim, count: Dim) -> None:
        self.fetch(first, count)

    def sweep(self, height: int, group: int, step: Step, fetch: list[str]) -> list[str]:
        def at(tap: int) -> list[str]:
            return block("", step(lambda r: f"strip[{r * self.stride + tap}]"))

        runs = f"int run = 0; run < {self.runs}; run++, strip += {self.pitch}"
        steps = [line for tap in self.taps for line in at(tap)]
        return ["const left *strip = a + row * a_row;", *loop(runs, steps)]


@dataclass(frozen=True)
class Windows(Rows):
    """Rows that begin at the entries of `starts`. Each is a run of `depth` at each of `runs`."""

    starts: Buffer
    runs: tuple[Dim, ...]

    parameters = "const int64_t *starts, int64_t runs, const int64_t *offsets"
    converted = True

    @property
    def variety(self) -> object:
        return "windows"

    def arguments(self, out: Function, first: Dim) -> list[str]:
        offsets = f"(const int64_t[]){{{', '.join(map(out.dim, self.runs))}}}"
        pointers = out.pointer(self.buffer, self.offset), out.pointer(self.starts, first)
        return [*pointers, str(len(self.runs)), offsets]

    def sweep(self, height: int, group: int, step: Step, fetch: list[str]) -> list[str]:
        starts = [f"const left *a{r} = a + starts[row + {r}];" for r in range(height)]
        inner = _along("offsets[run]", group, step, fetch)
        return starts + block("for (int64_t run = 0; run < runs; run++)", inner)
