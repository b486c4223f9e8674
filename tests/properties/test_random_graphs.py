"""A few packs of the random graphs that tests/fuzz.py runs by the thousand."""

import shutil
import subprocess
import sys

import fuzz
import pytest


@pytest.mark.parametrize("first", range(0, 6 * fuzz.PACK, fuzz.PACK))
def test_random_graphs_agree_with_onnxruntime(first):
    graphs = [fuzz.graph_of(seed) for seed in range(first, first + fuzz.PACK)]
    assert sum(len(graph.nodes) for graph in graphs) > 2 * fuzz.PACK
    assert fuzz.faults(graphs, threads=2) == {}


def test_graphs_in_which_the_last_bit_matters_agree_exactly():
    graphs = [fuzz.graph_of(seed, exact=True) for seed in range(fuzz.PACK)]
    assert fuzz.faults(graphs, threads=2) == {}


def test_a_wrong_result_is_noticed():
    graph = fuzz.graph_of(0)
    graph.outputs[0].arrays[0] = graph.outputs[0].arrays[0] + 1
    assert list(fuzz.faults([graph])) == [0]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_random_graphs_under_the_sanitizers():
    command = [sys.executable, fuzz.__file__, "150", "225", "--sanitize"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("0 of 75 graphs differ")
