"""Maps each traced tensor to a LiteRT tensor, by a rule or else by its definition."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from onnxcc.base.dtypes import FLOAT64, INTEGERS
from onnxcc.base.errors import UnsupportedError
from onnxcc.loops import Concatenation, Convolution, Tensor, Window
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scope import Origin
from onnxcc.symbolic import Dim, Expr
from onnxcc.tools.convert.litert import arrays, products
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.encoding import Encoding
from onnxcc.tools.convert.litert.labeled import Label, Labeled, joined
from onnxcc.tools.convert.litert.network import Node, compute_type, constant
from onnxcc.tools.convert.litert.sizes import Sizes
from onnxcc.tools.convert.litert.vectorizer import Vectorizer

type Results = Sequence[Labeled] | None  # None leaves them to the operator's definition.
type Rule = Callable[["Values", Call], Results]


class Values:
    """Axes are labelled by their numbers. An error in `known` is raised only on use."""

    def __init__(
        self,
        sizes: Sizes,
        calls: Mapping[Tensor, Call],
        rules: Mapping[str, Rule],
        exact: Collection[Origin],
    ) -> None:
        """The nodes in `exact` are computed as defined, without any operator that rounds more."""
        self.sizes, self.calls, self._rules, self._exact = sizes, calls, rules, exact
        self.known: dict[Tensor, Labeled | UnsupportedError] = {}
        # For the integers of a quantized tensor: their encoding, and the numbers they stand for.
        self.quantized: dict[Node, tuple[Encoding, Node]] = {}
        self._located: set[UnsupportedError] = set()

    def __getitem__(self, tensor: Tensor) -> Labeled:
        if 0 in tensor.shape:
            return Labeled.plain(constant(0, compute_type(tensor.dtype)))
        if tensor not in self.known:
            try:
                self.known[tensor] = self._translate(tensor)
            except UnsupportedError as error:
                self.known[tensor] = self.located(error, tensor.origin)
        if isinstance(found := self.known[tensor], UnsupportedError):
            raise found
        return found.fitted(self.extents(tensor))

    def located(self, error: UnsupportedError, origin: Origin) -> UnsupportedError:
        """Prefix the error with its node's name, unless an earlier node's is there."""
        if error not in self._located:
            self._located.add(error)
            error.args = (f"{origin} {error}",)
        return error

    def extents(self, tensor: Tensor) -> dict[Label, int]:
        return self.sizes.extents(tensor.shape)

    def shape(self, tensor: Tensor) -> tuple[int, ...] | None:
        """The shape, if it is fixed and not empty."""
        sizes = [self.sizes.simplified(size) for size in tensor.shape]
        fixed = tuple(size for size in sizes if isinstance(size, int) and size > 0)
        return fixed if len(fixed) == tensor.rank else None

    def in_layout(self, tensor: Tensor, axes: Sequence[Label] | None = None) -> Node:
        """All the elements, with the axes in the given order or else in the tensor's own."""
        return self[tensor].in_layout(axes or range(tensor.rank), self.extents(tensor))

    def elements(
        self, extents: Mapping[Label, int] | None = None, exact: bool = False
    ) -> Vectorizer:
        return Vectorizer(self.sizes, self.__getitem__, extents or {}, exact)

    def real_elements(self, tensor: Tensor) -> Labeled | None:
        """A mask of the elements that are not padding, or None if there is no padding."""
        return self.elements(self.extents(tensor)).in_range(dict(enumerate(tensor.shape)))

    def by_definition(self, tensor: Tensor) -> Labeled:
        if tensor.is_constant and not self._is_dequantized(tensor):
            array = tensor.numpy()  # A broadcast axis (stride 0) is stored only once.
            once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            return Labeled.plain(constant(once, compute_type(tensor.dtype)))
        if tensor.body is None:
            raise UnsupportedError("cannot be written with LiteRT's built-in operators")
        if tensor.dtype in INTEGERS and any(x.dtype == FLOAT64 for x in nodes(tensor.body)):
            raise UnsupportedError("computes integers by way of float64, which LiteRT lacks")
        extents = self.extents(tensor)
        axes: dict[Label, Label] = {
            counter.atom: axis
            for axis, counter in enumerate(tensor.index)
            if isinstance(counter, Expr)
        }
        counters = {counter: extents[axis] for counter, axis in axes.items()}
        return (
            self.elements(counters, tensor.origin in self._exact).value(tensor.body).renamed(axes)
        )

    def _is_dequantized(self, tensor: Tensor) -> bool:
        """Whether a constant rearranges quantized weights. Folding would lose their scales."""
        if tensor.body is None or tensor.body.op != "load":
            return False
        call = self.calls.get(source := tensor.body.detail)
        return bool(call and call.op_type == "DequantizeLinear") or self._is_dequantized(source)

    def _translate(self, tensor: Tensor) -> Labeled:
        call = self.calls.get(tensor)
        if call and (not tensor.is_constant or call.op_type == "DequantizeLinear"):
            rule = None if tensor.origin in self._exact else self._rules.get(call.op_type)
            if results := rule and rule(self, call):
                self.known.update(zip(call.results, results))
                return results[call.results.index(tensor)]
        found = None
        if isinstance(tensor.structure, Convolution) and not tensor.is_constant:
            found = self._convolution(tensor, tensor.structure)
        elif isinstance(tensor.structure, Concatenation) and not tensor.is_constant:
            found = self._concatenation(tensor.structure)
        return found or self.by_definition(tensor)

    def _concatenation(self, structure: Concatenation) -> Labeled | None:
        def length(part: Tensor) -> Dim:
            return self.sizes.simplified(part.shape[structure.axis])

        parts = [part for part in structure.parts if length(part) != 0]
        if not parts or not all(isinstance(length(part), int) for part in parts[:-1]):
            return None
        extents = [self.extents(part) for part in parts]
        shared = {axis: min(each[axis] for each in extents) for axis in extents[0]}
        extents = [shared | {structure.axis: each[structure.axis]} for each in extents]
        inputs = [self[part].fitted(each) for part, each in zip(parts, extents)]
        return joined(inputs, extents, structure.axis)

    def _convolution(self, tensor: Tensor, structure: Convolution) -> Labeled | None:
        x, weights = structure.input, structure.weights
        fixed = all(isinstance(self.sizes.simplified(size), int) for size in x.shape[2:])
        if not fixed or x.rank > 5:
            return None
        sizes, kernel, counts = map(self.extents, (x, weights, tensor))
        geometry = [
            Window(
                sizes[a],
                kernel[a],
                w.stride,
                w.dilation,
                self.sizes.simplified(w.before),
                0,
                counts[a],
            )
            for a, w in enumerate(structure.windows, 2)
        ]
        axes = products.channels_last(x.rank)
        spatial = [axis for axis in self[x].extents if axis not in (0, 1)]
        if spatial == [3, 2] and x.rank == 4:  # Transpose the filter, not the image.
            axes, geometry = [0, 3, 2, 1], geometry[::-1]
        image, filters = (self.in_layout(each, axes) for each in (x, weights))
        windows = products.in_two_axes(geometry)
        convolve = partial(products.conv, geometry=windows, groups=structure.groups)
        depth = filters.size // filters.shape[0]
        result = products.exact_product(convolve, (image, filters), (x, weights), depth)
        return Labeled(arrays.cast(result, compute_type(tensor.dtype)), axes) if result else None
