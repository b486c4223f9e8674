import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import floats, op_types, parse, prepare

from onnxcc import ModelError
from onnxcc.frontend.simplify import simplify


def xs(*shapes):
    return [{"x": floats(*shape)} for shape in shapes]


def test_shape_arithmetic_becomes_a_constant_that_fits_every_size(rewritten):
    model = parse("""g (float[n, s, 12] x) => (float[n, s, 3, 4] y) <int64 zero = {0},
            int64 one = {1}, int64 two = {2}, int64[1] axes = {0}, int64[1] heads = {3}> {
        shape = Shape(x)  a = Gather(shape, zero)  b = Gather(shape, one)  c = Gather(shape, two)
        a1 = Unsqueeze(a, axes)  b1 = Unsqueeze(b, axes)  c1 = Unsqueeze(c, axes)
        width = Div(c1, heads)  target = Concat<axis=0>(a1, b1, heads, width)
        y = Reshape(x, target) }""")
    assert rewritten(model, *xs((1, 5, 12), (3, 2, 12), (2, 0, 12))) == ["Reshape"]


def test_minus_one_is_not_used_where_the_other_sizes_may_be_zero(rewritten):
    model = parse("""g (float[n, h, w] x) => (float[n, ?] y) <int64[1] i = {0}, int64[1] j = {1},
            int64[1] k = {2}> {
        s = Shape(x)  n = Gather(s, i)  h = Gather(s, j)  w = Gather(s, k)  area = Mul(h, w)
        target = Concat<axis=0>(n, area)  y = Reshape(x, target) }""")
    rewritten(model, *xs((2, 3, 4), (0, 3, 4)))


def test_sizes_with_one_name_are_not_taken_to_be_equal(rewritten):
    model = parse("""g (float[n] x, float[n] z) => (int64[1] y, float[n] r) {
        a = Shape(x)  b = Shape(z)  y = Sub(a, b)  r = Relu(z) }""")
    rewritten(model, {"x": floats(2), "z": floats(5)})
    assert rewritten.model.graph.output[1].type.tensor_type.shape.dim[0].dim_param != "n"


def test_a_slice_is_not_taken_to_be_in_range(rewritten):
    model = parse("""g (float[n] x) => (int64[1] y) <int64[1] a = {0}, int64[1] b = {100}> {
        part = Slice(x, a, b)  y = Shape(part) }""")
    rewritten(model, *xs((5,), (200,)))


def test_a_rank_that_only_a_run_can_tell_stays_open(rewritten):
    model = parse("g (float[n, 2] x) => (int64[?] y) { s = Squeeze(x)  y = Shape(s) }")
    rewritten(model, *xs((1, 2), (3, 2)))


def test_a_size_reached_by_floats_is_known(rewritten):
    model = parse("""g (float[n] x) => (float[n] y) {
        s = Shape(x)  f = Cast<to=1>(s)  c = Ceil(f)  back = Cast<to=7>(c)
        e = Expand(x, back)  y = Relu(e) }""")
    assert rewritten(model, *xs((1,), (7,))) == ["Relu"]


def test_no_op_and_dead_nodes_go(rewritten):
    model = parse("""g (float[n, 4] x) => (float[n, 4] y) <float one = {1}, float zero = {0},
            int64[4] pads = {0, 0, 0, 0}, int64[1] axes = {0}, int64[2] once = {1, 1}> {
        a = Identity(x)  b = Dropout(a)  c = Mul(b, one)  d = Add(zero, c)  e = Pad(d, pads)
        f = Cast<to=11>(e)  g = Cast<to=1>(f)  h = Transpose(g)  i = Transpose(h)
        j = Unsqueeze(i, axes)  k = Squeeze(j, axes)  l = Tile(k, once)  dead = Exp(l)
        m = Relu(l)  y = Identity(m) }""")
    assert rewritten(model, *xs((1, 4), (3, 4))) == ["Relu"]


@pytest.mark.parametrize("middle", [10, 6, 9])
def test_a_cast_that_loses_something_stays(rewritten, middle):
    model = parse(
        f"g (float[9] x) => (float[9] y) {{ a = Cast<to={middle}>(x) y = Cast<to=1>(a) }}"
    )
    assert rewritten(model, *xs((9,))) == ["Cast", "Cast"]


def test_outputs_keep_their_names_when_they_are_inputs_constants_or_each_other(rewritten):
    model = parse("""g (float[2] x) => (float[2] a, float[2] b, float[2] c, int64[1] d, float[2] e)
    { a = Dropout(x)  b = Relu(x)  c = Relu(x)  d = Shape(x)  e = Identity(b) }""")
    rewritten(model, *xs((2,)))


def test_equal_nodes_merge_and_random_ones_do_not(rewritten):
    model = parse("g (float[n] x) => (float[n] y) { a = Exp(x)  b = Exp(x)  y = Add(a, b) }")
    assert rewritten(model, *xs((3,))) == ["Exp", "Add"]
    noise = prepare(
        parse("""g () => (float[3] y) {
        a = RandomUniform<shape=[3]>()  b = RandomUniform<shape=[3]>()  y = Sub(a, b) }""")
    )
    simplify(noise)
    assert op_types(noise) == ["RandomUniform", "RandomUniform", "Sub"]


@pytest.mark.parametrize(
    ("layer", "kernel", "shape"),
    [
        ("Conv<pads=[1, 1, 1, 1]>(x, w, b)", (4, 4, 3, 3), (2, 4, 5, 5)),
        ("Conv<group=2>(x, w)", (4, 2, 3), (2, 4, 5)),
        ("ConvTranspose<group=2, strides=[2, 2]>(x, w, b)", (6, 2, 2, 2), (2, 6, 3, 3)),
        ("Gemm<alpha=0.5, beta=2.0>(x, w, b)", (3, 4), (2, 3)),
        ("Gemm<transB=1>(x, w)", (4, 3), (2, 3)),
    ],
)
def test_batch_norm_and_channel_arithmetic_fold_into_a_layer(rewritten, layer, kernel, shape):
    free = ", ".join("?" * len(shape))
    statistics = {name: floats(4, seed=k) for k, name in enumerate("bgcm")}
    channels = floats(4, *[1] * (len(shape) - 2), seed=9)
    model = parse(
        f"""g (float[{free}] x) => (float[{free}] y) {{
        a = {layer}  n = BatchNormalization<epsilon=0.01>(a, g, c, m, v)
        p = Mul(k, n)  q = Sub(p, k)  y = Div(q, k) }}""",
        w=floats(*kernel), v=floats(4) ** 2, k=channels, **statistics,
    )  # fmt: skip
    assert len(rewritten(model, *xs(shape), tolerance=1e-4)) == 1


def test_a_layer_whose_result_is_read_twice_is_left_alone(rewritten):
    model = parse(
        """g (float[1, 2, 2, 2] x) => (float[1, 2, 2, 2] a, float[1, 2, 2, 2] y, float[1,2,2,2] z) {
        a = Conv(x, w)  y = Mul(a, k)  b = Conv<auto_pad="VALID">(x, w)  z = Mul(b, row) }""",
        w=floats(2, 2, 1, 1), k=floats(2, 1, 1), row=floats(2),
    )  # fmt: skip
    assert rewritten(model, *xs((1, 2, 2, 2))) == ["Conv", "Mul", "Conv", "Mul"]


@pytest.mark.parametrize(("filler", "left"), [(0, ["Conv"]), (1, ["Pad", "Conv"])])
def test_only_a_border_of_zeros_joins_a_convolution(rewritten, filler, left):
    model = parse(
        """g (float[1, 2, h, w] x) => (float[1, 2, ?, ?] y) <int64[8] pads = {0,0,1,0,0,0,2,1}> {
        p = Pad(x, pads, filler)  y = Conv<pads=[1, 0, 0, 1]>(p, k) }""",
        k=floats(2, 2, 3, 3), filler=np.float32(filler),
    )  # fmt: skip
    assert rewritten(model, *xs((1, 2, 4, 5))) == left


def test_matmul_and_add_become_gemm_unless_that_is_avoided(rewritten):
    text = "g (float[n, 3] x) => (float[n, 4] y) { p = MatMul(x, w)  y = Add(b, p) }"
    model = parse(text, w=floats(3, 4), b=floats(4))
    assert rewritten(model, *xs((2, 3))) == ["Gemm"]
    assert rewritten(model, *xs((2, 3)), avoid=["Gemm"]) == ["MatMul", "Add"]


def test_an_expand_goes_only_if_its_reader_gives_the_same_shape_without(rewritten):
    text = """g (float[n, 3] x, float[1, 3] z) => (float[n, 3] y) {{
        s = Shape(x)  e = Expand(z, s)  y = Add(e, {}) }}"""
    feeds = [{"x": floats(n, 3), "z": floats(1, 3)} for n in (1, 4)]
    assert rewritten(parse(text.format("x")), *feeds) == ["Add"]
    assert rewritten(parse(text.format("z")), *feeds) == ["Shape", "Expand", "Add"]


def test_transposes_cancel_across_elementwise_nodes(rewritten):
    model = parse(
        """g (float[n, 2, h, w] x) => (float[n, 4, h, w] y) {
        t = Transpose<perm=[0, 2, 3, 1]>(x)  a = Add(t, b)  r = Relu(a)  c = Concat<axis=-1>(r, t)
        y = Transpose<perm=[0, 3, 1, 2]>(c) }""",
        b=floats(2),
    )
    assert rewritten(model, *xs((1, 2, 3, 2), (2, 2, 2, 2))) == ["Add", "Relu", "Concat"]


def test_slices_that_cover_an_axis_become_a_split(rewritten):
    model = parse("""g (float[n, 5] x) => (float[n, 3] y, float[n, 2] z) <int64[1] zero = {0},
            int64[1] two = {2}, int64[1] end = {99}, int64[1] axes = {-1}> {
        b = Slice(x, two, end, axes)  y = Relu(b)  z = Slice(x, zero, two, axes) }""")
    assert rewritten(model, *xs((2, 5))) == ["Split", "Relu"]


def test_folding_does_not_make_the_file_larger_unless_asked(rewritten):
    model = parse("""g (float[100, 100] x) => (float[100, 100] y) <float two = {2}> {
        s = Shape(x)  ones = ConstantOfShape<value=float[1] {1}>(s)  big = Mul(ones, two)
        y = MatMul(x, big) }""")
    assert rewritten(model, *xs((100, 100))) == ["ConstantOfShape", "Mul", "MatMul"]
    assert rewritten(model, *xs((100, 100)), grow=True) == ["MatMul"]


def test_shared_weights_are_not_stored_twice(rewritten):
    text = """g (float[1, 40] x) => (float[1, 40] y) {
        a = MatMul(x, w)  t = Transpose(w)  y = MatMul(a, t) }"""
    assert "Transpose" in rewritten(parse(text, w=floats(40, 50)), *xs((1, 40)), tolerance=1e-4)


def test_quantized_and_float16_weights_stay_as_stored(rewritten):
    model = parse(
        """g (float[1, 8] x) => (float[1, 8] y) <float scale = {0.5}> {
        w = DequantizeLinear(q, scale)  t = Transpose(w)  v = Cast<to=1>(h)
        a = MatMul(x, t)  y = MatMul(a, v) }""",
        q=np.arange(64, dtype=np.int8).reshape(8, 8), h=floats(8, 8).astype(np.float16),
    )  # fmt: skip
    assert {"DequantizeLinear", "Cast"} <= set(rewritten(model, *xs((1, 8)), grow=True))


BRANCHES = """g (float[n, {}] x) => (float[n, ?] y) <int64 one = {{1}}, int64 three = {{3}}> {{
    s = Shape(x)  w = Gather(s, one)  c = Equal(w, three)
    a = If(c) <then_branch = t () => (float[?, ?] r) {{
                   k = Constant<value_float=2.0>()  r = Mul(x, k) }},
               else_branch = e () => (float[?, ?] r) {{ k = Identity(x)  r = Relu(k) }}>
    k2 = Exp(a)
    y = If(c) <then_branch = t () => (float[?, ?] r) {{ k = Neg(k2)  r = Abs(k) }},
               else_branch = e () => (float[?, ?] r) {{
                   r = Constant<value=float[1, 1] {{7}}>() }}> }}"""


def test_a_decided_if_is_inlined_and_another_is_simplified_within(rewritten):
    assert rewritten(parse(BRANCHES.format(3)), *xs((2, 3))) == ["Mul", "Exp", "Neg", "Abs"]
    assert rewritten(parse(BRANCHES.format("w")), *xs((2, 3), (1, 4))).count("If") == 2
    first = next(node for node in rewritten.model.graph.node if node.op_type == "If")
    assert [len(branch.g.node) for branch in first.attribute] == [1, 1]


@pytest.mark.parametrize("trips", ["Identity(given)", "Constant<value_int=3>()"])
def test_what_a_loop_changes_is_not_folded(rewritten, trips):
    text = """g (int64 given) => (float[?] y, int64[?, 1] sizes) <float[1] start = {1}> {
        n = TRIPS
        y, sizes = Loop(n, , start) <body = b (int64 i, bool c, float[?] s)
                => (bool c2, float[?] next, int64[1] size) {
            c2 = Identity(c)  size = Shape(s)  next = Concat<axis=0>(s, s) }> }"""
    rewritten(parse(text.replace("TRIPS", trips)), {"given": np.array(3)})


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("size", ["n", "4"])
def test_an_arange_loop_is_raised(rewritten, opset, size):
    model = parse(
        f"""g (float[{size}] x) => (int32[?] y) <int32 start = {{5}}, int32 step = {{-2}},
            bool yes = {{1}}> {{
        n = Size(x)
        last, y = Loop(n, yes, start) <body = b (int64 i, bool c, int32 s)
                => (bool c2, int32 next, int32 row) {{
            c2 = Identity(c)  next = Add(s, step)  row = Identity(s) }}> }}""",
        opset,
    )
    left = rewritten(model, *xs((4,), *[(1,), (0,)] * (size == "n")))
    assert "Loop" not in left
    assert ("Range" in left) == (opset == 13 and size == "n")


def test_inferred_shapes_replace_stored_ones(rewritten):
    model = parse("""g (float[batch, 4] x) => (float[rows, ?] y) <float[9, 9] a> {
        a = Relu(x)  y = Concat<axis=0>(a, x) }""")
    prepared = prepare(model)
    simplify(prepared)
    shapes = [str(node.outputs[0].shape) for node in prepared.model.graph]
    assert shapes == ["[batch,4]", "[rows,4]"]


def test_unknown_operators_stay_and_the_rest_is_simplified():
    prepared = prepare(
        parse("""g (float[2] x) => (float[2] y) <float a = {1}> {
        k = Add(a, a)  i = Identity(x)  u = local.Mystery(i, k)  j = Identity(u)  y = Relu(j) }""")
    )
    simplify(prepared)
    assert op_types(prepared) == ["Mystery", "Relu"]
    onnx.checker.check_model(ir.to_proto(prepared.model), full_check=True)


@pytest.mark.parametrize("line", ["Add(u, u, u)", "Transpose<perm=[7]>(t)", "Concat(u)", "If(u)"])
def test_a_malformed_node_that_cannot_be_traced_is_left_alone(line):
    text = "u = local.Mystery(x)  t = Transpose<perm=[0]>(u)"
    prepared = prepare(parse(f"g (float[2] x) => (float[2] y) {{ {text}  y = {line} }}"))
    simplify(prepared)
    assert op_types(prepared)[-1] == line.partition("(")[0].partition("<")[0]


def test_a_layer_keeps_its_name_and_takes_the_tensor_name_of_what_it_absorbs(rewritten):
    text = """g (float[1, 1, 2] x) => (float[1, 1, 2] y) {
        [stem] a = Conv(x, w)  [gain] y = Mul(a, w) }"""
    rewritten(parse(text, w=floats(1, 1, 1)), *xs((1, 1, 2)))
    assert [(node.name, *node.output) for node in rewritten.model.graph.node] == [("stem", "y")]


def test_a_model_that_contradicts_itself_is_refused():
    model = parse("g (float[2] x, float[3] z) => (float[2] y) { y = MatMul(x, z) }")
    with pytest.raises(ModelError, match='MatMul "y"'):
        simplify(prepare(model))
