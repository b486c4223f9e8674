"""Lowers a simplified model to a LiteRT network: traces it, translates it, and runs the passes."""

from functools import partial

from onnxcc.base.errors import UnsupportedError, quote
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline
from onnxcc.compiler.memory.capacities import read_capacities, sizes_behind
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.infer import Facts, infer
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.ops.containers import MAX_LISTED
from onnxcc.frontend.simplify.exactness import must_be_exact
from onnxcc.loops import Tensor
from onnxcc.loops.control import Branch, Repeat, items_of
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Define, Size
from onnxcc.tools.convert.litert import armnn, free_batch, layers, quantizers, selections
from onnxcc.tools.convert.litert.calls import Recorder
from onnxcc.tools.convert.litert.network import Network
from onnxcc.tools.convert.litert.passes import run_passes, warn_of_float_layers
from onnxcc.tools.convert.litert.sizes import Sizes, Unbounded
from onnxcc.tools.convert.litert.translator import translate
from onnxcc.tools.convert.litert.values import Rule, Values

_RULES: dict[str, Rule] = {
    **layers.RULES,
    **selections.RULES,
    **quantizers.RULES,
}
# LiteRT's MEAN, AVERAGE_POOL_2D, HARD_SWISH and RSQRT, which these may become, do not truly divide.
_MAY_ROUND_MORE = ("Div", "Mul", "Reciprocal", "ReduceMean", "GlobalAveragePool", "AveragePool")


def lower(prepared: Prepared, options: Options, for_armnn: bool = False) -> Network:
    operators = pipeline.registry(options)
    recorder = Recorder(operators, _RULES)
    facts = infer(prepared, None, recorder, most_unrolled=MAX_LISTED)
    operators.review(prepared.model, facts)
    if facts.error:
        raise facts.error
    for name in facts.containers.inputs | facts.containers.outputs:
        raise UnsupportedError(
            f"{quote(name)} is a sequence or an optional value, and LiteRT takes and gives only "
            "tensors. Cut it from the graph with --input or --output."
        )
    if facts.labels.strings:
        raise UnsupportedError(
            f"{quote(facts.labels.strings[0])} holds strings, which are not written for LiteRT. "
            "Cut it from the graph with --input or --output."
        )
    main = prepared.model.graph
    dividing = (node for node in main.all_nodes() if node.op_type in _MAY_ROUND_MORE)
    exact = {origin_of(node) for node in dividing if must_be_exact(node, main)}
    rules = dict(_RULES)
    for name in ("Resize", "Upsample", "Pad") if for_armnn else ():
        rules[name] = partial(armnn.without_sampling_layers, rules[name])
    capacities = _capacities(facts, options)

    def translated(batch: int, flat: bool) -> Network:
        values = Values(Sizes(capacities), recorder.calls, rules, exact)
        try:
            with facts.scope.active(), facts.scope.nested():
                network = translate(facts, values, batch, flat)
        except Unbounded as error:
            raise UnsupportedError(f"{error}.\n  {_bounding(facts, error.sizes)}") from None
        except UnsupportedError as error:
            remedy = "Export the rest by cutting it off with --input or --output."
            error.args = (f"{error}.\n  {remedy}",)
            raise
        return run_passes(network, options.half_weights(), for_armnn)

    def lowered(flat: bool) -> Network:
        if all(tensor.static_shape is not None for tensor in facts.inputs.values()):
            return translated(1, flat)
        try:
            if for_armnn:
                raise free_batch.NotFree("Arm NN takes none")
            least, *sizes = free_batch.batch_sizes(facts, prepared, capacities)
            return free_batch.generalized([translated(n, flat) for n in sizes], sizes, least)
        except free_batch.NotFree as error:
            raise _needs_fixed_sizes(facts, str(error)) from None

    try:
        network = lowered(flat=for_armnn)
    except UnsupportedError as error:
        # Unrolled, a loop may have sizes that are fixed in each trip, and so need no bound.
        if for_armnn or not any(isinstance(x, Branch | Repeat) for x in facts.scope.root.items):
            raise
        try:
            network = lowered(flat=True)
        except UnsupportedError:
            raise error from None
    warn_of_float_layers(network)
    return network


def _needs_fixed_sizes(facts: Facts, reason: str) -> UnsupportedError:
    free = {name: x for name, x in facts.inputs.items() if x.static_shape is None}
    written = {
        name: ",".join(str(size) if isinstance(size, int) else "SIZE" for size in tensor.shape)
        for name, tensor in free.items()
    }
    axes = [f"axis {axis} of {quote(name)}" for name, axis in facts.sizes.values() if name in free]
    flag = ",".join(f"{name}[{sizes}]" for name, sizes in written.items())
    return UnsupportedError(
        f"these sizes are free: {', '.join(axes)}. LiteRT can keep only a batch free, and here "
        f"{reason}.\n  Fix them with --input {quote(flag)}."
    )


def _capacities(facts: Facts, options: Options) -> dict[Size, int]:
    if options.capacity is None:
        return {}
    items = [*facts.scope.plan, *items_of(facts.scope.root)]
    shapes = [dim for item in items if isinstance(item, Tensor) for dim in item.shape]
    trips = [item.trips for item in items if isinstance(item, Repeat)]
    deciding = sizes_behind([*shapes, *(x for x in trips if x is not None)])
    defined = dict.fromkeys(item.size for item in items if isinstance(item, Define))
    return read_capacities(str(options.capacity), [size for size in defined if size in deciding])


def _bounding(facts: Facts, sizes: set[Size]) -> str:
    bounds = ",".join(sorted(f"{size.name}=MAX" for size in sizes))
    defined = (item for item in facts.scope.plan if isinstance(item, Define) and item.size in sizes)
    names = sorted({load.detail.name for item in defined for load in loads(item.value)})
    frozen = ",".join(f"{name}->VALUE" for name in names)
    freezing = f"Freeze its source with --input {quote(frozen)}, or give" if names else "Give"
    return f"{freezing} a bound with --capacity {bounds}."
