"""Time each scheduling pass on a model, and print the schedule after some of them.

python benchmarks/passes.py MODEL [--dump fuse bufferize] [--target NAME] [--optimize memory]
"""

import argparse
import time

from onnxcc import Options
from onnxcc.base import sources
from onnxcc.compiler import pipeline
from onnxcc.compiler.dump import dump
from onnxcc.compiler.passes import PASSES, build_schedule
from onnxcc.targets import find_target

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--dump", nargs="+", default=[], choices=[run.__name__ for run, _ in PASSES])
parser.add_argument("--target", default="host")
parser.add_argument("--optimize", choices=["speed", "memory"])
args = parser.parse_args()


def after_each(name, schedule):
    global start
    print(f"{name}: {time.perf_counter() - start:.3f} s")
    if name in args.dump:
        print(dump(schedule))
    start = time.perf_counter()


with pipeline.compiling(source := sources.resolve(args.model)):
    facts = pipeline.trace(pipeline.prepare(source, Options()), Options())
    if facts.error:
        raise facts.error
    start = time.perf_counter()
    build_schedule(facts, find_target(args.target, args.optimize), None, after_each)
