"""Chooses the order of the layers, which of them to stream, and which to compute in place."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxcc.base.dtypes import UINT8
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.memory.liveness import live_ranges
from onnxcc.compiler.memory.offsets import stack
from onnxcc.compiler.memory.placement import Placement
from onnxcc.compiler.passes.streaming.layers import Barrier, Layer
from onnxcc.compiler.passes.streaming.regions import Region, arena_bytes, regions_ending
from onnxcc.loops.scope import is_plan_time

# Memory above the least possible buys wider bands and fewer streamed layers.
_SLACKS = (1.0, 1.02, 1.05)

type Item = Layer | Barrier


@dataclass(frozen=True)
class Alone:
    """An item that is done all at once, perhaps in the place of a buffer that it reads last."""

    item: Item
    overwrites: Buffer | None
    private: int
    peak: int
    overhead: float = 0


type Choice = Alone | Region


def search(items: Sequence[Item], outputs: Sequence[Buffer]) -> Sequence[Choice]:
    """The quickest way through the items among those that need nearly the least memory."""
    orders = dict.fromkeys((tuple(items), tuple(_depth_first(items))))
    tables = [list(_choices(order, outputs)) for order in orders]
    least = min(map(_least_peak, tables))
    # The same peak may pack well or badly, so the ways are judged by the arena that they lead to.
    found = (_quickest(table, slack * least) for table in tables for slack in _SLACKS)
    arenas = {way: _packed(way, outputs) for way in dict.fromkeys(found) if way is not None}
    budget = _SLACKS[-1] * min(arenas.values())
    return min(
        (way for way, arena in arenas.items() if arena <= budget),
        key=lambda way: (sum(choice.overhead for choice in way), arenas[way]),
    )


def search_for_speed(
    items: Sequence[Item], outputs: Sequence[Buffer], cache: int, byte_cost: float
) -> Sequence[Choice]:
    """The quickest way, where a byte to or from memory costs `byte_cost` multiply-adds."""

    def priced(choice: Choice) -> Choice:
        if isinstance(choice, Region):
            layers, windows = [member.layer for member in choice.members], set(choice.windows)
            if choice.private + 4 * sum(layer.weights for layer in layers) > cache // 2:
                return replace(choice, overhead=math.inf)
        elif isinstance(choice.item, Layer):
            layers, windows = [choice.item], set()
        else:
            return choice
        # What is written is fetched first, and later written back.
        touched = {b: 1 for layer in layers for b in layer.reads}
        touched |= {layer.buffer: 2 for layer in layers}
        sizes = {b: b.nominal_bytes for b in touched.keys() - windows}
        missing = min(max(2 * sum(sizes.values()) / cache - 1, 0), 1)
        traffic = missing * sum(size * touched[b] for b, size in sizes.items())
        return replace(choice, overhead=choice.overhead + byte_cost * traffic)

    table = [list(map(priced, choices)) for choices in _choices(items, outputs)]
    return _quickest(table, math.inf) or ()


def _depth_first(items: Sequence[Item]) -> Iterator[Item]:
    """Each layer just before its first reader, so that one branch ends before the next begins."""
    layers: list[Layer] = []
    for item in items:
        if isinstance(item, Layer):
            layers.append(item)
        else:
            yield from _by_need(layers)
            yield item
            layers = []
    yield from _by_need(layers)


def _by_need(layers: Sequence[Layer]) -> Iterator[Layer]:
    writers: dict[Buffer, list[int]] = {}
    sources = []
    for position, layer in enumerate(layers):
        sources.append(sorted(k for buffer in layer.reads for k in writers.get(buffer, ())))
        writers.setdefault(layer.buffer, []).append(position)
    read = set(itertools.chain(*sources))
    pending = [(k, False) for k in reversed(range(len(layers))) if k not in read]
    seen = set()
    while pending:
        position, ready = pending.pop()
        if ready:
            yield layers[position]
        elif position not in seen:
            seen.add(position)
            pending += [(position, True), *((k, False) for k in reversed(sources[position]))]


def _choices(order: Sequence[Item], outputs: Sequence[Buffer]) -> Iterator[list[Choice]]:
    """For each position in an order, the choices that end there."""
    spans = live_ranges([*(item.buffers for item in order), outputs])
    made = {item.buffer for item in order if isinstance(item, Layer) and arena_bytes(item.buffer)}
    fixed = {*outputs, *(b for item in order if isinstance(item, Barrier) for b in item.buffers)}
    alive = 0
    for position, item in enumerate(order):
        own = dict.fromkeys(item.buffers)
        peak = alive + sum(arena_bytes(b) for b in own if spans[b].first == position)
        alive = peak - sum(arena_bytes(b) for b in own if spans[b].last == position)
        private = item.copied if isinstance(item, Layer) else 0
        alone = Alone(item, None, private, peak + private)
        if isinstance(item, Layer) and _is_movable(item) and item.buffer not in fixed:
            for buffer in item.overwritable:
                if spans[buffer].last == position and buffer in made:
                    alone = Alone(item, buffer, private, peak + private - arena_bytes(buffer))
        yield [alone, *regions_ending(order, position, spans, alive)]


def homes(way: Sequence[Choice]) -> dict[Buffer, Buffer]:
    """For each buffer that is computed in place, the one whose memory it ends up in."""
    found: dict[Buffer, Buffer] = {}
    for choice in way:
        if isinstance(choice, Alone) and isinstance(choice.item, Layer) and choice.overwrites:
            found[choice.item.buffer] = found.get(choice.overwrites, choice.overwrites)
    return found


def _packed(way: Sequence[Choice], outputs: Sequence[Buffer]) -> int:
    """The size of the arena, with what is private to each choice taken as one buffer."""
    home = homes(way)

    def used(choice: Choice) -> Iterator[Buffer]:
        yield Buffer("private", UINT8, (choice.private,))
        if isinstance(choice, Alone):
            yield from choice.item.buffers
        else:
            yield from (
                b for m in choice.members for b in m.layer.buffers if b not in choice.windows
            )

    uses = ([home.get(b, b) for b in buffers] for buffers in (*map(used, way), outputs))
    spans = {buffer: span for buffer, span in live_ranges(uses).items() if arena_bytes(buffer)}
    sizes = {buffer: buffer.nominal_bytes for buffer in spans}
    return Placement(spans, stack(spans, sizes), {}).height(sizes)


def _is_movable(layer: Layer) -> bool:
    return layer.part is None and all(map(is_plan_time, layer.whole.shape))


def _length(choice: Choice) -> int:
    return len(choice.members) if isinstance(choice, Region) else 1


def _least_peak(table: Sequence[Sequence[Choice]]) -> int:
    least = [0]
    for choices in table:
        least.append(min(max(least[-_length(choice)], choice.peak) for choice in choices))
    return least[-1]


def _quickest(table: Sequence[Sequence[Choice]], budget: float) -> tuple[Choice, ...] | None:
    """The way with the least overhead within a budget, if any keeps to it."""
    overheads, picked = [0.0], []

    def total(choice: Choice) -> float:
        return overheads[-_length(choice)] + choice.overhead if choice.peak <= budget else math.inf

    for choices in table:
        picked.append(min(choices, key=total))
        overheads.append(total(picked[-1]))
    path, end = [], len(table)
    while end:
        path.append(picked[end - 1])
        end -= _length(path[-1])
    return tuple(reversed(path)) if overheads[-1] < math.inf else None
