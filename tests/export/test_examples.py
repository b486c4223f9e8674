"""The examples in C print what their READMEs say, when run as those say."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from toolchains import CORTEX, needs, output_of


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("c_program", marks=needs("make", "cmake", "cc")),
        pytest.param("microcontroller", marks=needs(*CORTEX)),
    ],
)
def test_example(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "examples" / name, tmp_path / name)
    commands, expected = re.findall(r"```\w+\n(.*?)```", (folder / "README.md").read_text(), re.S)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert output_of("sh", "-ec", commands, cwd=folder, env=os.environ | path).endswith(expected)
