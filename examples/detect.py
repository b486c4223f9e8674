"""Find objects in an image with a YOLOv8 or YOLO11 file, and draw their boxes.

    python examples/detect.py yolov8n.onnx photo.jpg boxes.png

Bring your own model: Ultralytics writes one with `yolo export model=yolov8n.pt format=onnx`.
"""

import argparse
import ast

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import onnxcc

SIDE = 640  # for a model whose height and width are free
OVERLAP = 0.45  # the intersection over union above which two boxes are one object


def detect(model, image, threshold):
    """Each object's corners in the image's pixels, its class and its score."""
    (port,) = model.inputs
    height, width = (size if isinstance(size, int) else SIDE for size in port.shape[1:3])
    frame = ImageOps.pad(image, (width, height), color=(114, 114, 114), centering=(0, 0))
    rows, *masks = model.run({port.name: np.asarray(frame)[None]}).values()
    # After the box come the class scores, and then a segmentation model's mask weights.
    scores = rows[0, 4 : rows.shape[1] - (masks[0].shape[1] if masks else 0)]
    centres, sizes = rows[0, :2].T, rows[0, 2:4].T
    zoom = max(image.width / width, image.height / height)
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * zoom
    classes, best = scores.argmax(0), scores.max(0)
    left = np.argsort(-best)[: np.count_nonzero(best > threshold)]
    while left.size:
        top, left = left[0], left[1:]
        yield boxes[top].tolist(), int(classes[top]), float(best[top])
        left = left[(classes[left] != classes[top]) | (overlap(boxes[top], boxes[left]) < OVERLAP)]


def overlap(box, others):
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    return shared.prod(1) / (areas - shared.prod(1) + 1e-9)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "image", "out"):
        parser.add_argument(name)
    parser.add_argument("--threshold", type=float, default=0.25)
    arguments = parser.parse_args()

    # These options make the model take the image's own bytes.
    model = onnxcc.compile(arguments.model, input="{u8}", layout="nchw->nhwc", scale=255)
    names = ast.literal_eval(model.manifest.metadata["custom_metadata_map"].get("names", "{}"))
    image = ImageOps.exif_transpose(Image.open(arguments.image)).convert("RGB")
    pen = ImageDraw.Draw(image)
    for box, number, score in list(detect(model, image, arguments.threshold)):
        label, colour = f"{names.get(number, number)} {score:.2f}", f"hsl({number * 47},90%,45%)"
        pen.rectangle(box, outline=colour, width=2)
        pen.text((box[0] + 4, box[1] + 2), label, colour)
        print(label, *map(round, box))
    image.save(arguments.out)


if __name__ == "__main__":
    main()
