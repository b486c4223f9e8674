"""Run real programs on onnxruntime and on onnxcc, changing only the import, and compare.

    pip install rapidocr silero-vad "tokenizers>=1"    # and espeak-ng from the system
    python benchmarks/programs.py [ocr] [speech] [embeddings]

Each program runs on one thread in a process of its own, once to warm up and then three times.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import timeit
import wave
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import onnxcc.session
from onnxcc.extras import import_onnxruntime

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "Invoice 2048 is due on the first of March.",
    "A compiler turns a model into code for one processor.",
    "Platform 9",
    "Rain is expected in the north, with clear skies further south by the evening.",
    "Please keep your ticket until you leave the station.",
]
TOLERANCE = 1e-3


def ocr():
    """RapidOCR's detector, classifier and recogniser on two rendered pages."""
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    pages = [Image.new("RGB", size, "white") for size in [(1100, 760), (900, 330)]]
    for page, size in zip(pages, (28, 22)):
        font, text = ImageFont.load_default(size), "\n".join(SENTENCES)
        ImageDraw.Draw(page).multiline_text((30, 20), text, "black", font, spacing=size)
    models = Path(rapidocr.__file__).with_name("models")
    settings = {
        f"{stage}.model_path": str(next(models.glob(f"*_{stage.lower()}_*.onnx")))
        for stage in ("Det", "Cls", "Rec")
    }
    settings |= {"EngineConfig.onnxruntime.intra_op_num_threads": 1, "Global.log_level": "error"}
    reader = rapidocr.RapidOCR(params=settings)

    def work():
        found = [reader(page) for page in pages]
        exact = [line for x in found for line in zip(x.txts, x.boxes.tolist())]
        return exact, np.concatenate([x.scores for x in found])

    return work


def speech():
    """Silero's own functions, on sentences from espeak-ng with pauses between them."""
    import silero_vad
    import torch

    parts = []
    for sentence in SENTENCES:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-w", file.name, sentence], check=True)
            with wave.open(file.name) as sound:
                samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
                places = np.arange(0, len(samples), sound.getframerate() / 16000)
        parts += [np.interp(places, np.arange(len(samples)), samples), np.zeros(12000)]
    audio = torch.from_numpy(np.concatenate(parts)).float()
    model = silero_vad.load_silero_vad(onnx=True)
    return lambda: (
        silero_vad.get_speech_timestamps(audio, model),
        model.audio_forward(audio, 16000).numpy(),
    )


def embeddings():
    """MiniLM with its tokenizer: the sentences as one batch, and each alone as a query."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository, settings = "Xenova/all-MiniLM-L6-v2", onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"), settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()

    def embed(texts):
        rows = [np.int64(tokenizer.encode(text, padding=None).ids) for text in texts]
        ids = np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
        mask = np.sign(ids)  # The padding token is 0.
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        pooled = (session.run(None, feed)[0] * mask[..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def work():
        queries = np.concatenate([embed([text]) for text in SENTENCES])
        similarity = queries @ embed(SENTENCES).T
        return similarity.argsort().tolist(), similarity

    return work


PROGRAMS = {program.__name__: program for program in (ocr, speech, embeddings)}


def measure(name, ours):
    """What must be equal, what must be close, and the least wall and CPU seconds."""
    sys.modules["onnxruntime"] = onnxcc.session if ours else import_onnxruntime()
    work = PROGRAMS[name]()
    exact, numbers = work()
    times = [(timeit.timeit(work, number=1), time.process_time()) for _ in range(3)]
    wall, clock = zip(*times)
    return exact, numbers, min(wall), min(np.diff(clock))


def main(names):
    print("| Program | Answers | Difference | onnxcc | onnxruntime | Speed | Speed by CPU time |")
    print("|---|---|---|---|---|---|---|")
    agreed, context = True, multiprocessing.get_context("spawn")
    for name in names or PROGRAMS:
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            results = pool.map(measure, [name, name], [True, False])
            (ours, theirs), numbers, wall, cpu = zip(*results)
        difference = np.abs(numbers[0] - numbers[1]).max() if ours == theirs else np.inf
        agreed &= difference <= TOLERANCE
        print(
            f"| {name} | {len(theirs)}, {'equal' if ours == theirs else 'DIFFERENT'} "
            f"| {difference:.1e} | {wall[0] * 1e3:.0f} ms | {wall[1] * 1e3:.0f} ms "
            f"| {wall[1] / wall[0]:.2f}x | {cpu[1] / cpu[0]:.2f}x |",
            flush=True,
        )
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
