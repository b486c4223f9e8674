"""The operators of ai.onnx.ml, against onnxruntime, and labels at the border with Python."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from text_models import floats, session

import onnxcc

MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Whole numbers, so that they meet thresholds exactly; 70 rows are more than one block.
_CHOICES = np.float32([*range(-1, 7), 0.5, -0.0, 40, 2000, np.nan, np.inf, -np.inf])
TABLE = np.random.default_rng(0).choice(_CHOICES, (70, 4))
REAL = floats(70, 4)
WORDS = np.array([["ant", "\u00e9meu"], ["other", "ant"]], object)


def listed(*shape, seed=1):
    return floats(*shape, seed=seed).ravel().tolist()


def forest(prefix, trees, targets, modes=MODES[:1], missing=False, weights=1, positive=False):
    """Random trees in the older encoding, with nodes in no order but that the root is first."""
    rng, nodes, entries = np.random.default_rng(trees), [], []

    def grow(tree, depth):
        number = len(nodes)
        nodes.append([tree, number, "LEAF", 0, 0.0, 0, 0, 0])
        if depth == 0 or rng.random() < 0.15:
            for target in rng.choice(targets, weights, replace=False).tolist():
                weight = rng.random() / trees if positive else rng.normal()
                entries.append([tree, number, target, weight])
            return number
        mode, feature = str(rng.choice(modes)), int(rng.integers(4))
        true, false = grow(tree, depth - 1), grow(tree, depth - 1)
        for _ in range(3 * (mode == "BRANCH_EQ")):  # a set of categories, as LightGBM's are written
            value = float(rng.choice([1, 2, 3, 40, 2000, 0.5]))
            nodes.append([tree, len(nodes), mode, feature, value, true, false, 0])
            false = len(nodes) - 1
        tracks = int(missing and rng.integers(2))
        nodes[number][2:] = mode, feature, float(rng.integers(6)), true, false, tracks
        return number

    for tree in range(trees):
        grow(tree, 4)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, [*zip(*nodes), *zip(*entries)])))


def regressor(trees, targets, attributes=(), x=TABLE, **shape):
    lists = forest("target", trees, targets, **shape)
    return "TreeEnsembleRegressor", x, {"n_targets": targets, **lists, **dict(attributes)}


def classifier(labels, scores, attributes=(), **shape):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    lists = {f"classlabels_{kind}": labels, **forest("class", 9, scores, **shape)}
    return "TreeEnsembleClassifier", TABLE, lists | dict(attributes)


def machine(classes, kernel, **attributes):
    pairs, vectors = classes * (classes - 1) // 2, [3, 20, 1, 4][:classes]
    if attributes.pop("calibrated", False):
        attributes |= {"prob_a": listed(pairs, seed=5), "prob_b": listed(pairs, seed=6)}
    attributes |= {
        "classlabels_ints": [7, 5, 9, 1][:classes],
        "vectors_per_class": vectors,
        "support_vectors": listed(sum(vectors), 4),
        "coefficients": listed(classes - 1, sum(vectors), seed=2),
        "rho": listed(pairs, seed=3),
    }
    return "SVMClassifier", REAL, attributes | kernel_of(kernel)


def kernel_of(name):
    return {"kernel_type": name, "kernel_params": [0.25, 0.5, 3.0]}


def linear(scores, **attributes):
    return {"coefficients": listed(scores, 4), "intercepts": listed(scores, seed=2), **attributes}


CASES = [
    *(regressor(3, 1, modes=[mode], missing=k % 2) for k, mode in enumerate(MODES)),
    regressor(17, 3, {"base_values": [1.0, 2.0, 3.0]}, modes=MODES, missing=True, weights=2),
    regressor(1, 2, {"aggregate_function": "AVERAGE"}, TABLE.astype(np.float64)),
    regressor(3, 4, {"aggregate_function": "MIN"}),
    regressor(9, 2, {"aggregate_function": "MAX"}, weights=2),
    regressor(2, 5, {"post_transform": "SOFTMAX_ZERO"}),
    regressor(2, 1, {"post_transform": "PROBIT"}, positive=True),
    classifier([4, 2, 9], 3, {"post_transform": "SOFTMAX", "base_values": [0.5, 0.0, 1.0]}),
    classifier(["b", "a", "c"], 3, weights=3, positive=True),
    classifier([3, 8], 1, positive=True),
    classifier(["no", "yes"], 1, {"post_transform": "LOGISTIC", "base_values": [0.3]}),
    *(machine(4, kernel) for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")),
    machine(2, "RBF"),
    machine(2, "RBF", calibrated=True),
    machine(4, "RBF", calibrated=True),
    ("SVMRegressor", REAL, {"coefficients": listed(4), "rho": [0.5], **kernel_of("LINEAR")}),
    ("SVMRegressor", REAL, {"coefficients": listed(9), "rho": [0.1], "n_supports": 9,
        "support_vectors": listed(9, 4, seed=2), "one_class": 1, **kernel_of("RBF")}),
    ("LinearRegressor", REAL, linear(2, targets=2)),
    ("LinearClassifier", REAL, linear(3, classlabels_ints=[5, 3, 1], post_transform="LOGISTIC")),
    ("LinearClassifier", REAL, linear(1, classlabels_strings=["low", "high"])),
    ("Scaler", np.int64(REAL * 9), {"offset": listed(4), "scale": listed(4, seed=2)}),
    *(("Normalizer", REAL * (REAL[:, :1] > 0), {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Binarizer", REAL, {"threshold": 0.5}),
    ("Imputer", TABLE, {"imputed_value_floats": listed(4), "replaced_value_float": np.nan}),
    ("Imputer", np.int64(REAL), {"imputed_value_int64s": [8], "replaced_value_int64": 1}),
    ("OneHotEncoder", np.int64(REAL), {"cats_int64s": [1, -1, 0]}),
    ("OneHotEncoder", WORDS, {"cats_strings": ["\u00e9meu", "ant"]}),
    ("FeatureVectorizer", REAL, {"inputdimensions": [6]}),
    ("LabelEncoder", TABLE, {"keys_floats": [3.0, np.nan, 0.0, 40.0, -1.0, np.inf],
        "values_int64s": [1, 2, 3, 4, 5, 6], "default_int64": 9}),
    ("LabelEncoder", np.int64(REAL), {"keys_int64s": [1, 0], "values_strings": ["one", "nil"]}),
    ("LabelEncoder", WORDS, {"keys_strings": ["ant"], "values_floats": [1.5]}),
    ("CategoryMapper", WORDS, {"cats_strings": ["x", "ant"], "cats_int64s": [4, 6]}),
    ("ZipMap", REAL, {"classlabels_int64s": [9, 3, 5, 1]}),
    ("ZipMap", REAL[:2], {"classlabels_strings": ["d", "a", "c", "b"]}),
]  # fmt: skip


def model_of(op, x, attributes):
    outputs = ["label", "y"] if op.endswith("Classifier") else ["y"]
    node = helper.make_node(op, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    given = helper.make_tensor_value_info(
        "x", helper.np_dtype_to_tensor_dtype(x.dtype), ["rows", x.shape[1]]
    )
    graph = helper.make_graph([node], "g", [given], [onnx.ValueInfoProto(name=n) for n in outputs])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 4)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


@pytest.mark.parametrize(("op", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_agrees_with_onnxruntime(op, x, attributes):
    model = model_of(op, x, attributes)
    ours, theirs = onnxcc.InferenceSession(model, threads=2), session(model)
    assert [y.type for y in ours.get_outputs()] == [y.type for y in theirs.get_outputs()]
    assert all(len(y) == 0 for y in ours.run(None, {"x": x[:0]}))
    for actual, expected in zip(ours.run(None, {"x": x}), theirs.run(None, {"x": x}), strict=True):
        if isinstance(expected, list):
            assert actual == expected
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"nodes_truenodeids": [0] * len(a["nodes_modes"])}, "cycle"),
        (lambda a: {"nodes_falsenodeids": [999] * len(a["nodes_modes"])}, "node which does not"),
        (lambda a: {"nodes_featureids": [4] * len(a["nodes_modes"])}, "4 features and needs 5"),
        (lambda a: {"nodes_featureids": [-1] * len(a["nodes_modes"])}, "feature which does not"),
        (lambda a: {"target_ids": [1] * len(a["target_ids"])}, "target which does not"),
        (lambda a: {"nodes_treeids": [0]}, "has 1 nodes_treeids"),
    ],
)
def test_damaged_trees_are_refused(change, message):
    op, x, attributes = regressor(1, 1)
    with pytest.raises(onnxcc.ModelError, match=message):
        onnxcc.compile(model_of(op, x, attributes | change(attributes)))


def test_an_unknown_category_is_an_error_if_the_model_says_so():
    model = onnxcc.compile(model_of("OneHotEncoder", WORDS, {"cats_strings": ["ant"], "zeros": 0}))
    assert model.run({"x": [["ant", "ant"]]})["y"].tolist() == [[[1], [1]]]
    with pytest.raises(onnxcc.InputError, match="category that it does not know"):
        model.run({"x": WORDS})
    with pytest.raises(onnxcc.InputError, match="takes strings"):
        model.run({"x": np.array([["ant", None]])})


def test_strings_that_the_model_has_never_seen_pass_through_it():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 19]>
        g (string[n] a, string[n] b) => (string[m] joined, bool[n] same) {
            joined = Concat<axis=0>(b, last)  same = Equal(a, b) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.array(["end"], object), "last"))
    joined, same = onnxcc.compile(model).run({"a": ["x", "y"], "b": ["x", "z"]}).values()
    assert (joined.tolist(), same.tolist()) == (["x", "z", "end"], [True, False])


def test_an_export_lists_its_labels_and_gives_the_same(tmp_path):
    labels = ["b", 'a"*/', "\u00e9"]
    model = model_of(*classifier(labels, 3, modes=MODES, missing=True, weights=3))
    mapping = helper.make_node(
        "ZipMap", ["y"], ["maps"], domain="ai.onnx.ml", classlabels_strings=labels
    )
    model.graph.node.append(mapping)
    model.graph.output[1].name = "maps"
    project = onnxcc.export(model, tmp_path / "c", name="trees")
    project.make("all", "check")
    label, maps = project.run({"x": TABLE}).values()
    expected = session(model).run(None, {"x": TABLE})
    assert (label.tolist(), maps) == (expected[0].tolist(), expected[1])
    header = (tmp_path / "c" / "trees.h").read_text()
    assert "#define TREES_STRING_COUNT 3" in header and "TREES_OUTPUT_MAPS_LABELS" in header
