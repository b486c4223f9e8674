"""Classify a folder of images on a pool of processes, with an ImageNet model.

    python examples/process_pool.py classifier.onnx photos

A pickled model is only its file's name and its options. Each worker opens the same build from the
cache, and they share one copy of the weights in memory. Dask and Ray work in the same way.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import onnxcc

SIDE = 224
worker = {}  # what a process keeps between images, so that it opens the model once


def start(model):
    worker["model"] = model


def classify(path):
    model, image = worker["model"], ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE))
    (scores,) = model.run({model.inputs[0].name: np.asarray(image)[None]}).values()
    return int(scores.argmax())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "images"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()

    model = onnxcc.compile(
        arguments.model,
        input=f"[1,3,{SIDE},{SIDE}]{{u8}}",
        layout="nchw->nhwc",
        mean_values=[123.675, 116.28, 103.53],
        scale_values=[58.395, 57.12, 57.375],
        threads=1,  # The pool fills the cores.
    )
    paths, context = sorted(arguments.images.iterdir()), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=start, initargs=[model]) as pool:
        for path, number in zip(paths, pool.map(classify, paths)):
            print(path.name, number)


if __name__ == "__main__":
    main()
