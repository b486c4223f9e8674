"""Runs the commands and snippets in a page of the docs, with small models for the files named.

The blocks run in order, in one folder and one Python namespace. A block that starts with a
comment naming a file is saved under that name.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from PIL import Image
from small_models import ROOT
from text_models import floats

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SAVED = re.compile(r"(?:#|/\*) (\w+\.(?:py|c))\b")
# These set up the project or run these very tests.
SET_UP = re.compile(r"(make (demo|test|lint)|bash \.ci/run|pip install|pytest)\b")
SHELL = re.compile(r"[|$>*]")
QUOTED = re.compile(r'"[^"]*"')
PROGRAMS = re.compile(r"\b(?:c?make|cc|clang|qemu-[\w-]+|[\w-]*gcc)\b(?![/.])")
MIRROR = """<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
g (float[n, m] x) => (float[n, m] y) { y = com.example.Mirror(x) }"""
MODELS = {
    "model": small_models.segmenter,
    "classifier": small_models.classifier,
    "matting": small_models.matting,
    "mirror": lambda: onnx.parser.parse_model(MIRROR),
    "yolov8n-seg": small_models.segmenter,
    "yolov2": small_models.reorg,
    "yolov3": small_models.suppressor,
    "expand": small_models.expander,
}


def lay_out_files():
    for name, make in MODELS.items():
        onnx.save(make(), f"{name}.onnx")
    for folder in ("examples", "benchmarks"):
        shutil.copytree(ROOT / folder, folder)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 64, 96, 3), np.uint8)
    for folder in map(Path, ("samples", "frames", "photos")):
        folder.mkdir()
        for number, picture in enumerate(pixels):
            Image.fromarray(picture).save(folder / f"{number}.png")
    Image.fromarray(pixels[0]).save("photo.jpg")
    np.save("frame.npy", pixels[:1])
    np.savez("sample.npz", images=floats(1, 3, 64, 96))


def run_line(line, command):
    if missing := [name for name in PROGRAMS.findall(line) if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    words = shlex.split(line, comments=True)
    if words[:1] == ["onnxcc"] and not SHELL.search(QUOTED.sub("", line)):
        command(*words[1:])  # in this process, which saves a second a command
    elif not SET_UP.match(line):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        shell = ["bash", "-eo", "pipefail", "-c", line]
        subprocess.run(shell, env=os.environ | {"PATH": path}, check=True)


def follow(text, command):
    names = {"__name__": "snippet"}
    for language, code in BLOCK.findall(text):
        if saved := SAVED.match(code):
            Path(saved[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line, command)
