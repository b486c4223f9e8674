"""Quantize trained models with onnxcc and with onnxruntime, and compare each with float.

    python benchmarks/quantization.py FOLDER [NAME...] [--out FOLDER]

FOLDER holds rapidocr-det.onnx, rapidocr-rec.onnx, minilm.onnx and resnet18.onnx; docs/quantize.md
says where they come from. Both quantizers calibrate on the same samples, and onnxruntime runs both
files on others. MiniLM needs the package tokenizers, and ResNet-18 scikit-image for its photos.
"""

import argparse
import importlib.resources
import itertools
import logging
import pydoc_data.topics
import re
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont

import onnxcc
from onnxcc.backends.exact import reference_session

LINES = [
    *("Invoice 7731 due", "Gate B12 closes", "Hello, world!", "Fresh milk $3.49"),
    *("Quality Zone 580", "jumpy vixen 96%", "Edge compiler 2048", "Platform 9 north"),
    *("Keep left, slow", "Total: 415.20 EUR", "Open daily 8-17", "Warning: hot pipe"),
    *("the quick brown fox jumps", "Room 304, 2nd floor"),
]
PHOTOS = [
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"),
    *("camera.png", "coins.png", "brick.png", "ihc.png", "grass.png", "retina.jpg", "moon.png"),
]


def pages(height, width):
    """Six rendered pages to calibrate on, and eight with other words."""
    feeds = []
    for line in LINES:
        page = Image.new("RGB", (width, height), "white")
        for top in range(4, height - 40, 90):
            ImageDraw.Draw(page).text((8, top), line, "black", ImageFont.load_default(32))
        feeds.append({"x": np.asarray(page, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1})
    return feeds[:6], feeds[6:]


def sentences():
    """From Python's own language reference: 64 to calibrate on, and 64 others."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    tokenizer = Tokenizer.from_file(file).compile()
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,]{40,200}\.", prose)))
    feeds = []
    for sentence in np.random.default_rng(0).permutation(found)[:128]:
        ids = np.array([tokenizer.encode(str(sentence), padding=None).ids], np.int64)
        feeds.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    return feeds[:64], feeds[64:]


def crops():
    """Eight random crops of each of six photos to calibrate on, and of each of six others."""
    random, halves = np.random.default_rng(0), ([], [])
    for number, name in enumerate(PHOTOS):
        photo = Image.open(importlib.resources.files("skimage") / "data" / name).convert("RGB")
        for _ in range(8):
            side = int(min(photo.size) * random.uniform(0.6, 1))
            left, top = (random.integers(size - side + 1) for size in photo.size)
            crop = photo.resize((224, 224), box=(left, top, left + side, top + side))
            pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            halves[number % 2].append({"x": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    return halves


def same_text(got, want):
    """By CTC's rule: repeats merge, and class 0 is a blank."""
    texts = ([c for c, _ in itertools.groupby(x[0].argmax(1)) if c] for x in (got, want))
    return float(next(texts) == next(texts))


def overlap(got, want):
    """Of the pixels that are taken for text, at RapidOCR's threshold."""
    return ((got > 0.3) & (want > 0.3)).sum() / ((got > 0.3) | (want > 0.3)).sum()


def cosine(got, want):
    a, b = got[0].mean(0), want[0].mean(0)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def same_class(got, want):
    return float(got.argmax() == want.argmax())


MODELS = {
    "rapidocr-det": (lambda: pages(640, 640), overlap, "overlap of text pixels"),
    "rapidocr-rec": (lambda: pages(48, 320), same_text, "same text"),
    "minilm": (sentences, cosine, "cosine of embeddings"),
    "resnet18": (crops, same_class, "same top class"),
}


def quantize_with_onnxruntime(path, out, feeds):
    """Its static quantizer, per channel, after the preprocessing that it recommends."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        left = iter(feeds)

        def get_next(self):
            return next(self.left, None)

    model = onnx.load(path)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, out)
    quantization.quant_pre_process(out, out, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(out, out, Reader(), per_channel=True, activation_type=unsigned)


def results(path, feeds):
    session = reference_session(Path(path))
    return [session.run(None, feed)[0].astype(np.float64) for feed in feeds]


def snr(got, want):
    signal = sum(np.square(each).sum() for each in want)
    return 10 * np.log10(signal / sum(np.square(a - b).sum() for a, b in zip(got, want)))


def compare(name, path, folder):
    data, agreement, meaning = MODELS[name]
    calibration, others = data()
    ours, theirs, exact = (
        folder / f"{name}.onnx",
        folder / f"{name}-ort.onnx",
        results(path, others),
    )
    report = onnxcc.quantize(path, ours, *calibration, validation=others, threads=1)
    quantize_with_onnxruntime(path, theirs, calibration)
    found = [results(file, others) for file in (ours, theirs)]
    leads = [snr([a], [want]) - snr([b], [want]) for a, b, want in zip(*found, exact)]
    agreements = (f"{np.mean(list(map(agreement, each, exact))):.4f}" for each in found)
    print(
        f"| {name} | {report.integer_work:.0%} | {report.snr:.1f} | {snr(found[0], exact):.1f} "
        f"| {snr(found[1], exact):.1f} | {min(leads):.1f}, {np.median(leads):.1f} "
        f"| {meaning}: {', '.join(agreements)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--out", type=Path, help="keep the quantized files in this folder")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # onnxruntime's advice, once for each tensor
    print(
        "| Model | Work in int8 | Ours in onnxcc, dB | Ours in onnxruntime, dB | Theirs, dB "
        "| Our lead on a sample: least, median | Agreement with float: ours, theirs |"
    )
    print("|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            compare(name, arguments.folder / f"{name}.onnx", arguments.out or Path(scratch))


if __name__ == "__main__":
    main()
