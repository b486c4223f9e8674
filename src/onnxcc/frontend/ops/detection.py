"""Operators on bounding boxes."""

from collections.abc import Sequence

from onnxcc.base.dtypes import FLOAT32, INT64
from onnxcc.frontend.ops.arguments import expect_rank
from onnxcc.frontend.ops.movement import narrow
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.sorting import Heap
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Tensor,
    apply,
    cast,
    fold,
    require_equal,
    to_size,
    where,
)
from onnxcc.symbolic import clamp


def corners(box: Sequence[Scalar], centred: bool) -> list[Scalar]:
    """Two opposite corners of a box, which is given as those or by its centre and size."""
    if not centred:
        return list(box)
    return [apply(side, box[k], box[k + 2] / 2) for side in ("sub", "add") for k in (0, 1)]


def edges_and_area(box: Sequence[Scalar], centred: bool) -> list[Scalar]:
    """The two low edges, the two high edges and the area."""
    ordered = [apply(pick, box[k], box[k + 2]) for pick in ("min", "max") for k in (0, 1)]
    edges = corners(box, True) if centred else ordered
    return [*edges, (edges[2] - edges[0]) * (edges[3] - edges[1])]


def overlap(a: Sequence[Scalar], b: Sequence[Scalar]) -> Scalar:
    """The intersection over the union of two boxes, each as `edges_and_area` gives it."""
    height, width = (apply("min", a[k + 2], b[k + 2]) - apply("max", a[k], b[k]) for k in (0, 1))
    # The select also prevents a fused multiply-add, whose rounding would break exact ties.
    shared = where((height > 0) & (width > 0), height * width, 0)
    return where(shared > 0, shared / (a[4] + b[4] - shared), 0)


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    expect_rank(boxes, "boxes", 3)
    expect_rank(scores, "scores", 3)
    require_equal(boxes.shape[2], 4, "has boxes of {} values and needs {}")
    batch = require_equal(boxes.shape[0], scores.shape[0], "has batches of {} and {}")
    count = require_equal(boxes.shape[1], scores.shape[2], "has {} boxes and {} scores")
    wanted = to_size(max_output_boxes_per_class.item()) if max_output_boxes_per_class else 0
    most, classes = clamp(wanted, 0, count), scores.shape[1]
    allowed = apply("max", cast(iou_threshold.item() if iou_threshold else 0, FLOAT32), 0)
    floor = score_threshold.item().cast(scores.dtype) if score_threshold else None

    with Routine() as routine:
        rows, total = routine.tensor((batch * classes * most, 3), INT64), routine.tensor((), INT64)
        kept, found = routine.tensor((5, most), FLOAT32), routine.local(0)
        heap = Heap(routine, count, scores.dtype, largest=True)
        with routine.loops((batch, classes)) as (image, kind):
            with routine.loop(count) as j:
                score = scores[image, kind, j]
                with routine.when(True if floor is None else score > floor):
                    heap.add(score, j)
            taken = routine.local(0)
            with heap.drain(taken.value < most) as (_, place):
                given = [boxes[image, place.index, k].cast(FLOAT32) for k in range(4)]
                box = [
                    routine.local(v).value for v in edges_and_area(given, bool(center_point_box))
                ]

                def clash(k: Index) -> Scalar:
                    other = [kept[field, k[0]] for field in range(5)]
                    return (overlap(box, other) > allowed).cast(FLOAT32)

                with routine.when(fold("add", [taken.index], clash).eq(0)):
                    for field, value in enumerate(box):
                        routine.store(kept, (field, taken.index), value)
                    for column, entry in enumerate((image, kind, place.index)):
                        routine.store(rows, (found.index, column), entry)
                    taken.set(taken.value + 1)
                    found.set(found.value + 1)
        routine.store(total, (), found.value)
    return narrow(rows, 0, 0, to_size(total.item(), "count", rows.shape[0]))
