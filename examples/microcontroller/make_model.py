"""Writes keypad.onnx, which tells the key of a telephone from a tenth of a second of its tones."""

import numpy as np
import onnx

RATE = 8000
TONES = [697, 770, 852, 941, 1209, 1336, 1477, 1633]  # one for each row, then for each column

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
keypad (float[1, 1, 800] sound) => (int64[2] key)
<int64[3] grouped = {2, 4, -1}> {
    waves = Conv<strides = [4]>(sound, filters)
    squares = Mul(waves, waves)
    power = GlobalAveragePool(squares)
    phases = Reshape(power, grouped)
    tones = ReduceMean<axes = [2], keepdims = 0>(phases)
    key = ArgMax<axis = 1, keepdims = 0>(tones)
}
"""

if __name__ == "__main__":
    angles = 2 * np.pi * np.outer(TONES, np.arange(160)) / RATE
    filters = np.stack([np.sin(angles), np.cos(angles)], axis=1).reshape(16, 1, -1)
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(filters), "filters"))
    onnx.save(model, "keypad.onnx")
