"""Writes spots.onnx, which finds the bright spots in a grey image of any size."""

import onnx

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
spots (float[1, 1, height, width] image, float threshold) => (int64[count, 2] places)
<int64[2] outer = {0, 1}> {
    smooth = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image)
    brightest = MaxPool<kernel_shape = [7, 7], pads = [3, 3, 3, 3]>(smooth)
    peak = Equal(smooth, brightest)
    bright = Greater(smooth, threshold)
    found = And(peak, bright)
    plane = Squeeze(found, outer)
    indices = NonZero(plane)
    places = Transpose(indices)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), "spots.onnx")
