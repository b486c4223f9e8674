"""TensorRT's plug-in EfficientNMS, in which many exports of detectors end."""

import math
from collections.abc import Sequence

from onnxcc.base import limits
from onnxcc.base.dtypes import FLOAT32, INT32
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import logistic
from onnxcc.frontend.ops.arguments import expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.detection import corners, edges_and_area, overlap
from onnxcc.frontend.ops.movement import broadcast_to, reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.sorting import Heap
from onnxcc.loops import Index, Operand, Routine, Scalar, Tensor, apply, cast, fold, require
from onnxcc.symbolic import Dim

_CANDIDATES = 4096  # the plug-in looks only at this many of an image's best scores


def _decoded(shift: Sequence[Scalar], anchor: Sequence[Scalar], centred: bool) -> list[Scalar]:
    """The box that a network predicts relative to an anchor, in the coding of both."""
    if centred:
        centre = [shift[k] * anchor[k + 2] + anchor[k] for k in (0, 1)]
        return [*centre, *(anchor[k] * apply("exp", shift[k]) for k in (2, 3))]
    return [a + b for a, b in zip(*(edges_and_area(box, False)[:4] for box in (shift, anchor)))]


def efficient_nms(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    *,
    score_threshold: float = 0.0,
    iou_threshold: float = 0.5,
    max_output_boxes: int = 100,
    background_class: int = -1,
    score_activation: int = 0,
    class_agnostic: int = 0,
    box_coding: int = 0,
    plugin_version: object = None,
    plugin_namespace: object = None,
) -> tuple[Tensor, ...]:
    """For each image a count, and that many boxes, scores and classes, best first; then zeros."""
    one_of("box_coding", box_coding, 0, 1)
    if max_output_boxes < 1:
        raise ModelError(f"has max_output_boxes {max_output_boxes}, and needs at least 1")
    expect_rank(scores, "scores", 3, 4)
    expect_rank(boxes, "boxes", 3, 4)
    (batch, count, classes), most, centred = scores.shape[:3], max_output_boxes, bool(box_coding)
    expect_shape(scores, "scores", (batch, count, classes, 1)[: scores.rank])
    scores = reshape_to(scores, (batch, count, classes))
    require(count * classes <= limits.MAX_SIZE, "gets {} scores, past the limit", count * classes)
    expect_shape(boxes, "boxes", (batch, count, *boxes.shape[2:-1], 4))
    by_class = boxes if boxes.rank == 4 else reshape_to(boxes, (batch, count, 1, 4))
    by_class = broadcast_to(by_class, (batch, count, classes, 4))
    if anchors is not None:
        expect_shape(anchors, "anchors", (*anchors.shape[:1], count, 4))
        anchors = broadcast_to(anchors, (batch, count, 4))
    floor = score_threshold
    if score_activation:  # The logistic function keeps the order, so only the results need it.
        floor = (
            -math.inf if floor <= 0 else math.inf if floor >= 1 else math.log(floor / (1 - floor))
        )

    def box_at(image: Dim, row: Dim, kind: Dim) -> list[Scalar]:
        box = [by_class[image, row, kind, k].cast(FLOAT32) for k in range(4)]
        if anchors is not None:
            box = _decoded(box, [anchors[image, row, k].cast(FLOAT32) for k in range(4)], centred)
        return corners(box, centred)

    with Routine() as routine:
        totals = routine.tensor((batch, 1), INT32)
        best_boxes = routine.tensor((batch, most, 4), boxes.dtype)
        best_scores = routine.tensor((batch, most), scores.dtype)
        best_classes = routine.tensor((batch, most), INT32)
        kept = routine.tensor((5, most), FLOAT32)
        heap = Heap(routine, count * classes, scores.dtype, largest=True)

        def put(place: Index, box: Sequence[Operand], score: Operand, kind: Operand) -> None:
            for k, edge in enumerate(box):
                routine.store(best_boxes, (*place, k), edge)
            routine.store(best_scores, place, score)
            routine.store(best_classes, place, kind)

        with routine.loop(batch) as image:
            with routine.loop(most) as slot:
                put((image, slot), [0] * 4, 0, 0)
            with routine.loops((count, classes)) as (row, kind):
                score = scores[image, row, kind]
                with routine.when((score >= floor) & ~cast(kind, INT32).eq(background_class)):
                    heap.add(score, row * classes + kind)
            taken, seen = routine.local(0), routine.local(0)
            with heap.drain((taken.value < most) & (seen.value < _CANDIDATES)) as (key, place):
                seen.set(seen.value + 1)
                row = routine.local(place.value / classes).index
                label = routine.local(apply("fmod", place.value, classes))
                box = [routine.local(v).value for v in box_at(image, row, label.index)]
                mine = [routine.local(v).value for v in edges_and_area(box, False)]

                def clash(k: Index) -> Scalar:
                    close = (
                        overlap(mine, [kept[field, k[0]] for field in range(5)]) >= iou_threshold
                    )
                    rivals = best_classes[image, k[0]].eq(label.value) | bool(class_agnostic)
                    return (close & rivals).cast(FLOAT32)

                with routine.when(fold("add", [taken.index], clash).eq(0)):
                    for field, value in enumerate(mine):
                        routine.store(kept, (field, taken.index), value)
                    score = logistic(key.value) if score_activation else key.value
                    put((image, taken.index), box, score, label.value)
                    taken.set(taken.value + 1)
            routine.store(totals, (image, 0), taken.value)
    return totals, best_boxes, best_scores, best_classes


# TensorRT finds a plug-in by its name alone, so exporters put it in any of these domains.
for _domain in ("TRT", "trt.plugins", ""):
    op("EfficientNMS_TRT", domain=_domain)(efficient_nms)
