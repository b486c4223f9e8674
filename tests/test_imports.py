"""No file imports itself by way of others, even under TYPE_CHECKING or inside a function."""

import graphlib

import grimp


def test_no_import_cycle_between_files():
    graph = grimp.build_graph("onnxcc", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "onnxcc.runtime.model" in imports["onnxcc.api"]  # which has it only in those two ways
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, with the files of one
