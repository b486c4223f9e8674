"""Scheduling: a list of passes, each of which changes one `Schedule` in place."""

from collections.abc import Callable

from onnxcc.compiler.passes.attention import fuse_attention
from onnxcc.compiler.passes.batches import run_by_image
from onnxcc.compiler.passes.bufferize import bufferize, copy_operands, linearize, share_scratch
from onnxcc.compiler.passes.caches import find_caches
from onnxcc.compiler.passes.canonicalize import recast_convolutions, refresh_shapes
from onnxcc.compiler.passes.copies import insert_copies
from onnxcc.compiler.passes.exactness import find_exact_tensors
from onnxcc.compiler.passes.fixed_point import use_fixed_point
from onnxcc.compiler.passes.float16 import sharpen_logits, store_in_float16
from onnxcc.compiler.passes.fold_scale_bias import fold_scales_and_biases
from onnxcc.compiler.passes.fusion import fuse
from onnxcc.compiler.passes.integer_products import use_integer_products
from onnxcc.compiler.passes.layout import assign_layouts
from onnxcc.compiler.passes.peepholes import cheapen_activations
from onnxcc.compiler.passes.requantize import fold_requantization, shorten_requantization
from onnxcc.compiler.passes.select_kernels import Cheapest, select_kernels
from onnxcc.compiler.passes.signedness import match_signedness
from onnxcc.compiler.passes.streaming.rewrite import stream_layers
from onnxcc.compiler.passes.tables import look_up_stored_tables
from onnxcc.compiler.schedule import Chooser, Schedule
from onnxcc.frontend.infer import Facts
from onnxcc.targets import Target

MOST_THREADS = 256

# Each with the one goal that it serves, if it does not serve both.
PASSES: list[tuple[Callable[[Schedule], None], str | None]] = [
    (refresh_shapes, None),
    (match_signedness, None),
    (use_integer_products, None),
    (look_up_stored_tables, None),
    (recast_convolutions, "speed"),
    (find_exact_tensors, None),
    (select_kernels, None),
    (insert_copies, None),
    (fuse, None),
    (shorten_requantization, None),
    (use_fixed_point, None),
    (cheapen_activations, None),
    (fold_scales_and_biases, None),
    (fold_requantization, None),
    (assign_layouts, None),
    (linearize, None),
    (store_in_float16, None),
    (sharpen_logits, None),
    (fuse_attention, None),
    (stream_layers, None),
    (run_by_image, "speed"),
    (copy_operands, None),
    (find_caches, None),
    (bufferize, None),
    (share_scratch, "speed"),
]


def build_schedule(
    facts: Facts,
    target: Target,
    choose: Chooser | None = None,
    after_each: Callable[[str, Schedule], None] = lambda name, schedule: None,
    serial: bool = False,
) -> Schedule:
    """This uses up the facts, whose tensors are rewritten. `choose` overrules the cost models."""
    most = 1 if serial else MOST_THREADS
    threads = facts.scope.size("threads", "", plan_time=True, low=1, limit=most, nominal=1)
    schedule = Schedule(facts, target, threads, choose or Cheapest())
    for run, goal in PASSES:
        if goal in (None, target.optimize):
            run(schedule)
            after_each(run.__name__, schedule)
    return schedule
