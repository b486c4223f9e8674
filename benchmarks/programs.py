"""Run real libraries on onnxruntime, and on onnxcc through `install()`, and compare.

    python benchmarks/programs.py [PROGRAM ...] [--yolo FILE]

Each program needs the library of its name from PyPI, but for these: `piper` needs piper-tts,
`optimum` and `sentence_transformers` need optimum-onnx, and `silero` needs silero-vad. Those that
hear speech need espeak-ng from the system. `ultralytics` runs the ONNX export given with --yolo.

Each runs on one thread in a process of its own, once to warm up and then three times.
"""

import argparse
import functools
import multiprocessing
import os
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


def rapidocr():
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


def spoken(sentences):
    """Sentences from espeak-ng at 16 kHz, with pauses between them."""
    parts = []
    for sentence in sentences:
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            subprocess.run(["espeak-ng", "-w", file.name, sentence], check=True)
            with wave.open(file.name) as sound:
                samples = np.frombuffer(sound.readframes(sound.getnframes()), np.int16) / 32768
                places = np.arange(0, len(samples), sound.getframerate() / 16000)
        parts += [np.interp(places, np.arange(len(samples)), samples), np.zeros(12000)]
    return np.concatenate(parts).astype(np.float32)


def silero():
    import silero_vad
    import torch

    audio, model = torch.from_numpy(spoken(SENTENCES)), silero_vad.load_silero_vad(onnx=True)
    return lambda: (
        silero_vad.get_speech_timestamps(audio, model),
        model.audio_forward(audio, 16000).numpy(),
    )


def faster_whisper():
    """Its voice activity detector."""
    from faster_whisper import vad

    audio, options = spoken(SENTENCES), vad.VadOptions(min_silence_duration_ms=300)
    whole = audio[: len(audio) // 512 * 512]
    return lambda: (vad.get_speech_timestamps(audio, options), vad.get_vad_model()(whole))


def openwakeword():
    import openwakeword

    words = ["alexa", "hey_jarvis"]
    files = [Path(openwakeword.MODELS[word]["model_path"]).with_suffix(".onnx") for word in words]
    if not all(file.exists() for file in files):
        openwakeword.utils.download_models(words)
    audio = np.int16(32767 * spoken(["Alexa", SENTENCES[0], "Hey Jarvis"]))
    model = openwakeword.Model(words, inference_framework="onnx")

    def work():
        np.random.seed(0)  # `reset` fills the model's history from noise
        model.reset()
        scores = np.array([list(frame.values()) for frame in model.predict_clip(audio)])
        return np.argwhere(scores > 0.5).tolist(), scores

    return work


def piper():
    """Without its noise, which no two engines draw alike."""
    from huggingface_hub import hf_hub_download
    from piper_tts import PiperVoice, SynthesisConfig

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [hf_hub_download("rhasspy/piper-voices", voice + suffix) for suffix in ("", ".json")]
    speaker, settings = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def work():
        sounds = [x.audio_float_array for x in speaker.synthesize(SENTENCES[0], settings)]
        return list(map(len, sounds)), np.concatenate(sounds)

    return work


def magika():
    """The types of some files of Python's own library."""
    import magika

    model, library = magika.Magika(), Path(os.__file__).parent
    files = [
        file for kind in ("py", "txt", "css") for file in sorted(library.rglob(f"*.{kind}"))[:4]
    ]

    def work():
        results = model.identify_paths(files)
        return [str(x.output.label) for x in results], np.array([x.score for x in results])

    return work


def ultralytics():
    """The boxes in the library's two sample photographs, as shares of their size."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")  # which stops its analytics
    import ultralytics

    model = ultralytics.YOLO(os.environ["YOLO_FILE"], task="detect")

    def work():
        found = [
            model(file, verbose=False)[0].boxes for file in sorted(ultralytics.ASSETS.iterdir())
        ]
        rows = np.concatenate([np.column_stack([x.cls, x.xyxyn, x.conf]) for x in found])
        # By class and then by place, since the order by score hangs on the last bits.
        rows = rows[np.lexsort([rows[:, 1:5] @ [1, 3, 7, 17], rows[:, 0]])]
        return rows[:, 0].tolist(), rows[:, 1:]

    return work


@functools.cache
def minilm():
    """A folder with the sentence encoder and its tokenizer."""
    from huggingface_hub import hf_hub_download

    names = ["config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    files = ["onnx/model.onnx", *(f"{name}.json" for name in names)]
    return Path([hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in files][-1]).parent


def ranking(embed):
    """Embeds the sentences as one batch, and each alone as a query."""

    def work():
        queries = np.concatenate([embed([text]) for text in SENTENCES])
        similarity = queries @ embed(SENTENCES).T
        return similarity.argsort().tolist(), similarity

    return work


def fastembed():
    import fastembed
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    fastembed.TextEmbedding.add_custom_model(
        name, PoolingType.MEAN, True, ModelSource(hf=name), 384
    )
    model = fastembed.TextEmbedding(name, threads=1, specific_model_path=str(minilm()))
    return ranking(lambda texts: np.array(list(model.embed(texts))))


def optimum():
    """Through IOBinding, on PyTorch's memory."""
    import torch
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(minilm())
    model = ORTModelForFeatureExtraction.from_pretrained(
        minilm(), file_name="model.onnx", use_io_binding=True
    )

    def embed(texts):
        states = model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(states[:, 0]).numpy()

    return ranking(embed)


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(minilm()), backend="onnx", device="cpu")
    return ranking(lambda texts: model.encode(texts, normalize_embeddings=True))


PROGRAMS = {
    program.__name__: program
    for program in (
        *(ultralytics, magika, fastembed, optimum, sentence_transformers, piper, openwakeword),
        *(faster_whisper, rapidocr, silero),
    )
}


def measure(name, ours):
    """What must be equal, what must be close, and the least wall and CPU seconds."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    os.environ.update(TOKENIZERS_PARALLELISM="false")
    onnxruntime = import_onnxruntime()
    if ours:
        onnxcc.session.install()
    # Not every library lets its threads be chosen. This also shows that the engine was used.
    engine, sessions = onnxruntime.InferenceSession, []
    initialize = engine.__init__

    def on_one_thread(session, model, sess_options=None, *arguments, **keywords):
        settings = sess_options or onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        initialize(session, model, settings, *arguments, **keywords)
        sessions.append(session)

    engine.__init__ = on_one_thread
    work = PROGRAMS[name]()
    exact, numbers = work()
    assert exact and {isinstance(each, onnxcc.InferenceSession) for each in sessions} == {ours}
    times = [(timeit.timeit(work, number=1), time.process_time()) for _ in range(3)]
    wall, clock = zip(*times)
    return exact, numbers, min(wall), min(np.diff(clock))


def main(names):
    print("| Program | Answers | Difference | onnxcc | onnxruntime | Speed | Speed by CPU time |")
    print("|---|---|---|---|---|---|---|")
    agreed, context = True, multiprocessing.get_context("spawn")
    for name in names:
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "programs", nargs="*", choices=PROGRAMS, metavar="PROGRAM", help=", ".join(PROGRAMS)
    )
    parser.add_argument("--yolo", type=Path, help="a YOLO detector that ultralytics exported")
    arguments = parser.parse_args()
    chosen = arguments.programs or list(PROGRAMS)
    if "ultralytics" in chosen and not arguments.yolo:
        parser.error("the program ultralytics needs --yolo FILE")
    os.environ["YOLO_FILE"] = str(arguments.yolo)
    sys.exit(main(chosen))
