"""The options of every command and Python call, declared once."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Sequence
from types import UnionType
from typing import Any, Literal, Self, get_args

from onnxcc.base import option_syntax as syntax
from onnxcc.base.errors import UsageError, nearest, quote

_LISTS = ("input", "input_shape", "output", "mean_values", "scale_values", "layout")
NATIVE = ("native",)
_IS_HALF = {"fp16": True, "half": True, "fp32": False, "float": False}


def _entries(value: Any) -> Sequence[Any]:
    """The entries of an option that takes one value or several."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _backends(value: object) -> tuple[object, ...]:
    """One entry for each backend. They are checked where they are looked up."""
    entries: list[object] = []
    for each in NATIVE if value is None else _entries(value):
        entries += map(str.strip, each.split(",")) if isinstance(each, str) else [each]
    return tuple(entries)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to change a model and build it. Bad syntax is refused on construction."""

    input: str | None = None
    """Set sizes, types or values, or cut at a tensor: `name[1,3,?,32..1280]{f32}->value,...`."""

    input_shape: str | None = None
    """Shapes by position, for the names in --input or else all inputs: `[1,3,640,640],[1,2]`."""

    batch: int | str | None = None
    """The size of the batch axis: a number, `?` or a range such as `1..8`."""

    output: str | None = None
    """Cut the graph at these tensors: `a,b`."""

    reverse_input_channels: bool = False
    """Swap RGB and BGR, before the mean and the scale."""

    mean_values: str | None = None
    """Subtract these from the channels: `[R,G,B]` or `name[R,G,B],...`."""

    scale_values: str | None = None
    """Divide the channels by these, after the mean: `[R,G,B]` or `name[R,G,B],...`."""

    scale: float | str | None = None
    """Divide the model's floating-point inputs by this number, after the mean."""

    layout: str | None = None
    """The model's layout, then the one that the caller wants to use: `name(nchw->nhwc),...`."""

    source_layout: str | None = None
    """The model's layout: `name(nchw),...`."""

    target_layout: str | None = None
    """The layout that the caller wants to use: `name(nhwc),...`."""

    data_type: str | None = None
    """The type of stored weights: FP32, or FP16, which is --compress_to_fp16."""

    freeze_placeholder_with_value: str | None = None
    """Replace inputs by constants: `name->value,...`."""

    override: Sequence[str] = ()
    """Make this input, which has a default, one to feed. Data that names it does so too."""

    compress_to_fp16: bool = False
    """Store weights as float16."""

    # The options from here on configure the build, and do not edit the model.

    threads: int | None = None
    """The number of threads to run on."""

    seed: int | None = None
    """Makes random operators draw the same series of numbers each time the model is loaded."""

    target: str = "host"
    """The processor to generate code for."""

    optimize: Literal["speed", "memory"] | None = None
    """Go for the shortest time or the least memory. The default is the target's."""

    precision: Literal["f32", "half", "bf16"] | None = None
    """What matrix products multiply in. half is the target's fastest 16-bit arithmetic, and the
    default for a float16 model on Arm. Otherwise the default is f32."""

    capacity: int | str | None = None
    """A limit on data-dependent sizes, such as a count of boxes: `100`, or `count=100,...`."""

    plugin: Sequence[str | os.PathLike[str]] = ()
    """Python files that define custom operators, or from Python `Operators` objects too."""

    backends: Sequence[str] = NATIVE
    """Where nodes may run, in order of preference: `native,onnxruntime[:PROVIDER],openvino`."""

    def __post_init__(self) -> None:
        for name in _LISTS:
            object.__setattr__(self, name, syntax.as_text(getattr(self, name)))
        self._check_types()
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"--threads is {self.threads}. Give 1 or more.")
        if self.optimize not in (None, "speed", "memory"):
            raise syntax.syntax_error("--optimize", self.optimize, "Give speed or memory.")
        if self.precision not in (None, "f32", "half", "bf16"):
            raise syntax.syntax_error("--precision", self.precision, "Give f32, half or bf16.")
        # Normalize to tuples, so that equal options hash alike.
        plugins = (os.fspath(x) if isinstance(x, os.PathLike) else x for x in _entries(self.plugin))
        object.__setattr__(self, "plugin", tuple(plugins))
        object.__setattr__(self, "override", tuple(sorted(set(map(str, _entries(self.override))))))
        object.__setattr__(self, "backends", _backends(self.backends))
        self.input_specs()  # Parse each option now, so that bad syntax is refused early.
        self.input_shapes()
        self.batch_size()
        self.output_names()
        self.means()
        self.scales()
        self.uniform_scale()
        self.layouts()
        self.half_weights()

    def _check_types(self) -> None:
        names = {str: "str", int: "int", float: "float", bool: "bool", type(None): "None"}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kinds = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
            accepted = (*kinds, int) if float in kinds else kinds
            if all(kind in names for kind in kinds) and not isinstance(value, accepted):
                raise UsageError(
                    f"option {field.name} is {quote(value)} of type {type(value).__name__}. "
                    f"Give it as {' or '.join(map(names.__getitem__, kinds))}."
                )

    @classmethod
    def of(cls, **keywords: Any) -> Self:
        """Options from a user's keyword arguments."""
        names = [field.name for field in dataclasses.fields(cls)]
        for keyword in keywords:
            if keyword not in names:
                remedy = nearest(keyword, names) or f" The options are {', '.join(names)}."
                raise UsageError(f"there is no option {quote(keyword)}.{remedy}")
        return cls(**keywords)

    def fingerprint(self) -> str:
        """A hash of every option that changes the compiled model."""
        compiled = dataclasses.replace(self, threads=None, seed=None)
        return hashlib.sha256(ascii(compiled).encode()).hexdigest()

    def for_prepared(self) -> Options:
        """Only the build options, for a model to which the model options have been applied."""
        names = [field.name for field in dataclasses.fields(self)]
        return Options(**{name: getattr(self, name) for name in names[names.index("threads") :]})

    def input_specs(self) -> list[syntax.InputSpec]:
        """The entries of `input`, then those of `freeze_placeholder_with_value`."""
        specs = syntax.parse_inputs("--input", self.input) if self.input else []
        flag, text = "--freeze_placeholder_with_value", self.freeze_placeholder_with_value
        frozen = syntax.parse_inputs(flag, text) if text else []
        if any(spec.value is None or not spec.name for spec in frozen):
            raise syntax.syntax_error(flag, text, "Write name->value,...")
        return specs + frozen

    def input_shapes(self) -> list[tuple[syntax.Size, ...]]:
        """The entries of `input_shape`."""
        return syntax.parse_shapes(self.input_shape) if self.input_shape else []

    def batch_size(self) -> syntax.Size:
        """The value of `batch`: None when it is free or not given."""
        size = None if self.batch is None else syntax.parse_size("--batch", str(self.batch))
        if size == 0:
            raise UsageError("--batch is 0. Give 1 or more.")
        return size

    def output_names(self) -> list[str]:
        """The entries of `output`."""
        return syntax.split_entries("--output", self.output) if self.output else []

    def means(self) -> list[syntax.ChannelValues]:
        """The entries of `mean_values`."""
        text = self.mean_values
        return syntax.parse_channel_values("--mean_values", text) if text else []

    def scales(self) -> list[syntax.ChannelValues]:
        """The entries of `scale_values`."""
        text = self.scale_values
        entries = syntax.parse_channel_values("--scale_values", text) if text else []
        if any(0 in entry.values for entry in entries):
            raise UsageError("--scale_values holds a zero. Inputs are divided by these values.")
        return entries

    def uniform_scale(self) -> float | None:
        """The value of `scale`."""
        if self.scale is None:
            return None
        if self.scale_values:
            raise UsageError("--scale and --scale_values both divide the input. Give only one.")
        try:
            scale = float(self.scale)
        except ValueError, OverflowError:
            scale = math.nan
        if scale == 0 or not math.isfinite(scale):
            raise syntax.syntax_error("--scale", self.scale, "Give a finite number other than 0.")
        return scale

    def layouts(self) -> list[syntax.LayoutSpec]:
        """The entries of `layout`, or those of `source_layout` joined with `target_layout`."""
        if self.layout:
            if self.source_layout or self.target_layout:
                raise UsageError("give --layout, or --source_layout and --target_layout, not both.")
            return syntax.parse_layouts("--layout", self.layout)
        source, target = self.source_layout, self.target_layout
        specs = syntax.parse_layouts("--source_layout", source) if source else []
        for wanted in syntax.parse_layouts("--target_layout", target) if target else []:
            open_specs = [spec for spec in specs if spec.target is None]
            matches = [spec for spec in open_specs if spec.name == wanted.name]
            if len(specs) == 1 and "" in (specs[0].name, wanted.name):
                matches = open_specs
            if not matches:
                raise UsageError(
                    f"--target_layout {quote(target)} needs the model's own layout too. "
                    "Give it for the same tensors with --source_layout."
                )
            specs[specs.index(matches[0])] = syntax.LayoutSpec(
                matches[0].name or wanted.name, matches[0].source, wanted.target
            )
        return specs

    def half_weights(self) -> bool:
        """Whether weights are to be stored as float16."""
        name = (self.data_type or "fp32").lower()
        if name not in _IS_HALF:
            raise syntax.syntax_error("--data_type", self.data_type, "Give FP16 or FP32.")
        return self.compress_to_fp16 or _IS_HALF[name]
