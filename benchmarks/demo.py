"""Compile a trained sentence encoder once, and run it at two sizes beside onnxruntime."""

import sys
import time

import numpy as np

import onnxcc

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
VOCABULARY = 30_000
TOLERANCE = 1e-3


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, VOCABULARY, (batch, length))
    ones, zeros = np.ones_like(ids), np.zeros_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": zeros}


def main():
    print(f"Fetching and compiling {MODEL}", flush=True)
    start = time.perf_counter()
    onnxcc.compile(MODEL)
    print(f"Ready in {time.perf_counter() - start:.1f} s. That one build serves both sizes.\n")
    print(f"{'tokens':>8} {'onnxcc':>10} {'onnxruntime':>12} {'speed':>7} {'difference':>11}")
    for batch, length in (1, 16), (4, 128):
        result = onnxcc.bench(MODEL, tokens(batch, length), against="onnxruntime")
        ours, theirs = result.engines["onnxcc"], result.engines["onnxruntime"]
        print(
            f"{f'{batch} x {length}':>8} {ours.seconds * 1e3:7.2f} ms "
            f"{theirs.seconds * 1e3:9.2f} ms "
            f"{result.speedup:6.2f}x {theirs.difference:11.1e}"
        )
        if theirs.difference > TOLERANCE:
            sys.exit("The results differ.")
    print(f"\nThe results agree, relative to their scale. Threads for each: {result.threads}.")


if __name__ == "__main__":
    try:
        main()
    except onnxcc.Error as error:
        sys.exit(f"error: {error}")
