"""Write a small model with YOLOv2's reorg layer, which moves each 2x2 block into the channels.

    python make_model.py reorg.onnx
    onnxcc verify reorg.onnx --plugin with_tensors.py --input_shape "[1,3,26,26]"

As in exported YOLOv2 files, the layer is Reshapes and a Transpose. Each `with_*.py` here replaces
Reshape by a user's own, whose output size is the value of its second input.
"""

import sys

import numpy as np
import onnx

GRAPH = """
<ir_version: 8, opset_import: ["": 13]>
reorg (float[1, 3, height, width] image) => (float[1, 8, rows, columns] features)
<int64[6] pick = {0, 1, 2, 0, 3, 0},
 int64[6] pair = {1, 1, 1, 2, 1, 2}, int64[6] halve = {1, 1, 2, 1, 2, 1},
 int64[4] merge = {1, 4, 1, 1}, int64[4] half = {1, 1, 2, 2}>
{
    fine = Conv <pads = [1, 1, 1, 1]> (image, first)
    sizes = Shape(fine)
    spread = Gather(sizes, pick)
    paired = Mul(spread, pair)
    split_shape = Div(paired, halve)
    [split] cells = Reshape(fine, split_shape)
    moved = Transpose <perm = [0, 3, 5, 1, 2, 4]> (cells)
    deeper = Mul(sizes, merge)
    joined_shape = Div(deeper, half)
    [join] coarse = Reshape(moved, joined_shape)
    features = Conv(coarse, second)
}
"""


def make_model():
    model, random = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for name, shape in {"first": (4, 3, 3, 3), "second": (8, 16, 1, 1)}.items():
        weights = random.standard_normal(shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


if __name__ == "__main__":
    onnx.save(make_model(), sys.argv[1])
