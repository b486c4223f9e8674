"""`onnxcc run`: runs a model on each sample, and optionally saves the results."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed, results_file
from onnxcc.tools.data.samples import Data, samples


def results(
    source: Source,
    options: Options,
    data: Sequence[Data],
    dump: Sequence[str],
    state: Mapping[str, str],
    out: str | os.PathLike[str] | None,
) -> Iterator[Feed]:
    """Each sample's outputs in turn. With several samples, `out` holds them as `NUMBER/NAME`."""
    with ExitStack() as stack:
        store = stack.enter_context(results_file(out)) if out is not None else None
        if dump:
            from onnxcc.tools.verify.probe import Probe

            probe = Probe(source, options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            model = Model(
                probe.with_outputs([*probe.outputs, *probe.matching(dump)]), options.for_prepared()
            )
        else:
            model = Model(source, options)
        run = model.with_state(state).run if state else model.run
        feeds = samples(source, options, data, [p for p in model.inputs if p.name not in state])
        first = list(itertools.islice(feeds, 2))
        for number, feed in enumerate(itertools.chain(first, feeds)):
            outputs = run(feed)
            if store:
                for name, array in outputs.items():
                    store(f"{number}/{name}" if len(first) > 1 else name, array)
            yield outputs
