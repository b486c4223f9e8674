"""Time onnxcc and its peers on this machine, on one thread, and print a Markdown table.

    python benchmarks/arm/board.py MODEL... [--precision half]

It is the real measurement of what estimate.py estimates. The peers come from
`pip install onnxruntime ai-edge-litert` and `pip install --no-deps ncnn pnnx mnn`.
"""

import statistics
from functools import partial

import comparison
import peers

import onnxcc
from onnxcc.tools.timer import repeated


def measure(given, engine, model, feed, folder):
    if engine == "onnxcc":
        precision = "half" if given.precision == "half" else "f32"
        compiled = onnxcc.compile(model, threads=1, precision=precision)

        def run():
            return list(compiled.run(feed).values())
    else:
        run = peers.load(engine, peers.convert(engine, model, feed, folder), feed, given.precision)
    return 1000 * statistics.median(repeated(run, given.seconds)), run()


if __name__ == "__main__":
    parser = comparison.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and model")
    given = parser.parse_args()
    comparison.compare(given, partial(measure, given), "Milliseconds")
