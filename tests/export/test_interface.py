"""The C interface, as programs in C and C++ use it."""

import re
import subprocess

import numpy as np
import onnx
import pytest
from text_models import floats, parse
from toolchains import STRICT, assert_runs_right, classifier, detections, detector, needs, output_of

import onnxcc

pytestmark = needs("make", "gcc")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("projects")


@pytest.fixture(scope="module")
def sorter(home):
    bounds = "x[1..2,3,1..64,1..48]"
    project = onnxcc.export(classifier(), home / "sorter", name="sorter", input=bounds)
    project.make("CC=gcc", STRICT)
    return project


@pytest.fixture(scope="module")
def finder(home):
    project = onnxcc.export(
        detector(), home / "finder", detections(9, 4), name="finder", capacity=10
    )
    project.make("CC=gcc", STRICT)
    return project


def printed_by(text, folder, *projects, compiler="gcc", suffix="c"):
    source = folder / f"main.{suffix}"
    source.write_text("#include <stdio.h>\n#include <string.h>\n" + text)
    folders = [f"-I{project.folder}" for project in projects]
    libraries = [project.folder / f"lib{project.name}.a" for project in projects]
    output_of(compiler, "-Wall", "-Werror", *folders, source, *libraries, "-lm", cwd=folder)
    return output_of(folder / "a.out").splitlines()


def example(project, folder, x, *flags):
    np.save(folder / "x.npy", x)
    return output_of(project.folder / "example", *flags, folder, folder / "x.npy")


def test_a_library_has_no_state_and_needs_little(sorter, finder):
    for project in (sorter, finder):
        lines = output_of("nm", project.folder / f"lib{project.name}.a").splitlines()
        symbols = [line.split()[-2:] for line in lines if " " in line]
        assert {kind for kind, _ in symbols} <= set("TtRrU")  # nothing is writable
        assert all(name.startswith(project.name) for kind, name in symbols if kind in "TR")
        assert not [name for kind, name in symbols if kind == "U" and re.search("alloc|free", name)]


@pytest.mark.parametrize(("boxes", "above"), [(9, 4), (40, 10), (5, 0), (1, 1)])
def test_counts_branches_and_loops(finder, boxes, above):
    assert_runs_right(finder, detector(), detections(boxes, above))


def test_a_count_over_its_capacity_is_refused_and_not_cut(finder):
    with pytest.raises(
        onnxcc.InputError, match=r"(?s)is exceeded.* is 11 and has a capacity of 10"
    ):
        finder.run(detections(40, 11))
    with pytest.raises(onnxcc.InputError, match="is 11 and has a capacity of 10"):
        onnxcc.compile(detector(), capacity=10).run(detections(40, 11))


def test_sizes_that_do_not_suit_are_refused(sorter, finder):
    with pytest.raises(onnxcc.InputError, match=r'input "x".* from 1 to 64 on axis 2'):
        sorter.run({"x": floats(1, 3, 65, 8)})
    with pytest.raises(onnxcc.InputError, match="needs 3 on axis 1 and has 4"):
        sorter.run({"x": floats(1, 4, 8, 8)})
    with pytest.raises(onnxcc.InputError, match="NonMaxSuppression"):
        finder.run(detections(9, 4) | {"scores": floats(1, 1, 8)})


def test_the_maximum_covers_every_plan(sorter, tmp_path):
    (line,) = printed_by(
        """#include "sorter.h"
        int main(void) {
            long most = 0;
            for (int k = 0; k < 2 * 64 * 48; k++) {
                sorter_tensor x = {0, {k % 2 + 1, 3, k / 2 % 64 + 1, k / 128 + 1}}, outputs[2];
                sorter_plan plan;
                sorter_fault fault;
                if (sorter_make_plan(&plan, SORTER_MAX_THREADS, &x, outputs, &fault)) return 1;
                if (plan.arena_bytes > most) most = plan.arena_bytes;
            }
            printf("%ld %d\\n", most, SORTER_MAX_ARENA_BYTES);
        }""",
        tmp_path,
        sorter,
    )
    assert line == f"{sorter.max_arena_bytes} {sorter.max_arena_bytes}"


def test_inspect_foretells_the_memory(sorter, tmp_path):
    x = floats(2, 3, 30, 17)
    memory = onnxcc.inspect(classifier(), {"x": x}, input="x[1..2,3,1..64,1..48]").memory
    assert example(sorter, tmp_path, x) == f"arena_bytes {memory.arena}\n"
    assert (sorter.folder / "sorter_weights.bin").stat().st_size == memory.weights


def test_mistakes_in_the_context_are_statuses(sorter, tmp_path):
    lines = printed_by(
        """#include "sorter.h"
        static _Alignas(SORTER_ALIGNMENT) char arena[SORTER_MAX_ARENA_BYTES];
        static float x[3 * 8 * 8], y[2][5];
        static sorter_tensor input = {x, {1, 3, 8, 8}}, outputs[] = {{y[0]}, {y[1]}};
        static sorter_plan plan;
        static sorter_fault fault = {"none"};

        static void attempt(const void *weights, void *memory, int64_t bytes) {
            const sorter_context context = {weights, memory, bytes};
            const sorter_status status = sorter_run(&plan, &context, &input, outputs, &fault);
            char text[20];
            printf("%s: %s\\n", sorter_status_text(status), sorter_fault_text(&fault, text, 20));
        }

        int main(void) {
            sorter_make_plan(&plan, 1, &input, outputs, &fault);
            attempt(sorter_weights, arena, plan.arena_bytes);
            attempt(sorter_weights, arena, plan.arena_bytes - 1);
            attempt(sorter_weights, arena + 1, plan.arena_bytes);
            attempt(sorter_weights, NULL, plan.arena_bytes);
            attempt(NULL, arena, plan.arena_bytes);
            input.shape[2] = -8;
            sorter_make_plan(&plan, 1, &input, outputs, &fault);
            attempt(sorter_weights, arena, sizeof arena);
        }""",
        tmp_path,
        sorter,
    )
    assert lines == [
        "success: none",
        "the arena is too small: the arena is too sm",
        "the context is not set up right: the arena is null, ",
        "the context is not set up right: the arena is null, ",
        "the context is not set up right: the weights are nul",
        "the model cannot take these inputs: the plan is one tha",
    ]


def test_threads_and_any_order_of_pieces_give_the_same_result(sorter, tmp_path):
    x, results = floats(2, 3, 64, 48), []
    for threads in ("1", "3"):
        example(sorter, tmp_path, x, "--threads", threads)
        results.append(np.load(tmp_path / "output_0.npy"))
    np.testing.assert_array_equal(*results)
    lines = printed_by(
        """#include "sorter.h"
        static _Alignas(SORTER_ALIGNMENT) char arena[SORTER_MAX_ARENA_BYTES];
        static float x[2 * 3 * 64 * 48], y[3][10];

        static void backwards(void *calls, sorter_task *task, void *step, int64_t count) {
            *(int *)calls += count;
            while (count--) task(step, count, count % SORTER_MAX_THREADS);
        }

        static int always(void *pool) { return pool != NULL; }

        int main(void) {
            sorter_tensor input = {x, {2, 3, 64, 48}}, outputs[] = {{y[0]}, {y[2]}};
            sorter_context context = {sorter_weights, arena, sizeof arena};
            sorter_plan plan;
            sorter_fault fault;
            int calls = 0;
            for (unsigned k = 0; k < sizeof x / sizeof *x; k++) x[k] = k % 7;
            sorter_make_plan(&plan, SORTER_MAX_THREADS, &input, outputs, &fault);
            sorter_run(&plan, &context, &input, outputs, &fault);
            memset(arena, -1, sizeof arena);
            outputs[0].data = y[1], context.parallel = backwards, context.pool = &calls;
            sorter_run(&plan, &context, &input, outputs, &fault);
            printf("%d %d %d\\n", calls > 0, y[0][0] > 0, !memcmp(y[0], y[1], sizeof y[0]));
            const int even = calls;
            memset(arena, -1, sizeof arena);
            memset(y[1], 0, sizeof y[1]);
            calls = 0, context.uneven = always;
            sorter_run(&plan, &context, &input, outputs, &fault);
            printf("%d %d\\n", calls > even, !memcmp(y[0], y[1], sizeof y[0]));
        }""",
        tmp_path,
        sorter,
    )
    assert lines == ["1 1 1", "1 1"]


def test_the_roomy_plan_gives_the_same_result(tmp_path):
    project, x = onnxcc.export(classifier(), tmp_path, check=False), floats(2, 3, 61, 47)
    project.make("CC=gcc", "CFLAGS=-O0 -DONNXCC_ROOMY -Wall -Wextra -Werror -fsanitize=address")
    results = []
    for threads in ("1", "2"):
        example(project, tmp_path, x, "--threads", threads)
        results.append(np.load(tmp_path / "output_0.npy"))
    np.testing.assert_array_equal(*results)


@needs("g++")
def test_two_models_link_into_one_cpp_program_and_a_state_is_fed_back(sorter, finder, tmp_path):
    lines = printed_by(
        """#include "finder.h"
        #include "sorter.h"
        alignas(SORTER_ALIGNMENT) static char arena[SORTER_MAX_ARENA_BYTES];

        int main() {
            float image[3] = {}, y[2][5], box[4] = {0, 0, 1, 1}, states[2][2] = {};
            sorter_tensor x = {image, {1, 3, 1, 1}}, sorted[] = {{y[0], {}}, {y[1], {}}};
            sorter_context sorting = {sorter_weights, arena, sizeof arena};
            sorter_plan first;
            sorter_fault fault;
            if (sorter_make_plan(&first, 1, &x, sorted, &fault)) return 1;
            if (sorter_run(&first, &sorting, &x, sorted, &fault)) return 1;
            printf("%.1f\\n", y[0][0]);

            finder_tensor inputs[] = {{box, {1, 1, 4}}, {box + 3, {1, 1, 1}}, {0, {2}}}, found[2];
            finder_context finding = {finder_weights, arena, sizeof arena};
            finder_plan second;
            finder_fault other;
            if (finder_make_plan(&second, 1, inputs, found, &other)) return 1;
            for (int frame = 0; frame < 3; frame++) {
                inputs[FINDER_INPUT_STATE].data = states[frame % 2];
                found[FINDER_OUTPUT_NEXT].data = states[1 - frame % 2];
                if (finder_run(&second, &finding, inputs, found, &other)) return 1;
            }
            printf("%.2f %d\\n", states[1][0], (int)found[FINDER_OUTPUT_KEPT].shape[0]);
        }""",
        tmp_path,
        sorter,
        finder,
        compiler="g++",
        suffix="cpp",
    )
    assert lines == ["0.2", "0.75 1"]


@needs("cmake", "ctest")
def test_cmake_builds_and_tests_outside_the_folder(finder, tmp_path):
    output_of("cmake", "-S", finder.folder, "-B", tmp_path)
    output_of("cmake", "--build", tmp_path)
    assert "100% tests passed" in output_of("ctest", cwd=tmp_path)


@pytest.mark.parametrize(("steps", "verdict"), [(1, "passed"), (30, "FAILED")])
def test_the_check_lets_a_quantized_model_round_the_other_way(steps, verdict, tmp_path):
    text = "g (float[8] x) => (uint8[8] y) { y = QuantizeLinear(x, scale, zero) }"
    model = parse(text, scale=np.float32(1), zero=np.uint8(100))
    project, vector = onnxcc.export(model, tmp_path), tmp_path / "test_vector.bin"
    *rest, last = vector.read_bytes()
    vector.write_bytes(bytes([*rest, last + steps]))
    project.make("selftest")
    done = subprocess.run(tmp_path / "selftest", capture_output=True, text=True)
    assert done.stdout.split()[-1] == verdict


def test_the_check_notices_damaged_weights(tmp_path):
    model = parse("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=floats(8, 8))
    project = onnxcc.export(model, tmp_path)
    weights = tmp_path / "model_weights.bin"
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    with pytest.raises(onnxcc.UsageError, match="FAILED"):
        project.make("check")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not a .npy file"),
        (np.zeros((1, 3, 4, 4)), "another type"),
        (np.zeros((3, 4, 4), "f"), "another rank"),
        (np.zeros((1, 3, 4, 4), "f", order="F"), "Fortran"),
        (b"\x93NUMPY\x01\x00\x76\x00{", "cut short"),
    ],
    ids=["empty", "type", "rank", "order", "short"],
)
def test_the_example_refuses_bad_files(sorter, content, problem, tmp_path):
    path = tmp_path / "x.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    done = subprocess.run([sorter.folder / "example", tmp_path, path], capture_output=True)
    assert done.returncode == 1
    assert problem in done.stderr.decode()


def test_a_models_names_stay_text(tmp_path):
    names = [
        '*/ "); } #error \\',
        "??/\n#error $(shell touch made) `x` |",
        "%s%n{}{0}\x1b[2J\u00e9",
    ]
    names += ["a.b", "a_b", "int", "42"]
    tensors = [onnx.helper.make_tensor_value_info(n, 1, [f"{n}*/", 2]) for n in names]
    nodes = [onnx.helper.make_node("Concat", names[:2], [n], n, axis=1) for n in names[2:]]
    outputs = [onnx.helper.make_tensor_value_info(n, 1, None) for n in names[2:]]
    graph = onnx.helper.make_graph(nodes, names[0], tensors[:2], outputs)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 13)])
    onnx.save(model, path := tmp_path / "9 $(shell touch made); x.onnx")
    project = onnxcc.export(path, tmp_path / "a folder")
    assert project.make(STRICT, "all", "check").endswith("passed\n")
    x = floats(3, 2)
    results = project.run({names[0]: x, names[1]: -x})
    assert list(results) == names[2:]
    np.testing.assert_array_equal(results["int"], np.hstack([x, -x]))
    with pytest.raises(onnxcc.InputError, match=r"%s%n.* 3 and 4"):
        project.run({names[0]: x, names[1]: floats(4, 2)})
    assert not list(tmp_path.rglob("made"))
    assert "\x1b" not in (project.folder / "README.md").read_text()


def test_the_data_chooses_the_case_of_a_rank(tmp_path):
    model = parse("g (float[n, 2] x) => (float[?] y) { y = Squeeze(x) }")
    for rows, other in ((1, 3), (3, 1)):
        project = onnxcc.export(model, tmp_path / str(rows), {"x": floats(rows, 2)})
        project.make()
        assert_runs_right(project, model, {"x": floats(rows, 2)})
        assert "axis 0 is 1" in (project.folder / "README.md").read_text()
        with pytest.raises(onnxcc.InputError, match="was compiled for the case"):
            project.run({"x": floats(other, 2)})


@pytest.mark.parametrize(
    "text",
    [
        "g () => (float[2] y) { y = Constant<value = float[2] {1, 2}>() }",
        "g (float16[3] x, bool[0] e) => (float16[3] y, bool[0] f) { y = Neg(x) f = Not(e) }",
    ],
    ids=["no inputs", "half and empty"],
)
def test_unusual_signatures(text, tmp_path):
    assert onnxcc.export(parse(text), tmp_path).make(STRICT, "all", "check").endswith("passed\n")


def test_random_numbers_are_new_on_each_run_and_a_seed_repeats_them(tmp_path):
    model = parse("g () => (y) { y = RandomUniform<shape=[1]>() }")
    project = onnxcc.export(model, tmp_path / "dice", name="dice")
    assert "passed" in project.make("CC=gcc", STRICT, "all", "check")
    program = """#include "dice.h"
        static _Alignas(DICE_ALIGNMENT) char arena[DICE_MAX_ARENA_BYTES + 1];
        int main(void) {
            float y;
            dice_tensor output = {&y};
            dice_plan plan;
            dice_fault fault;
            dice_random stream = {5, 0};
            dice_context context = {dice_weights, arena, sizeof arena};
            if (dice_make_plan(&plan, 1, NULL, &output, &fault)) return 1;
            for (int run = 0; run < 4; run++) {
                context.random = run < 2 ? NULL : &stream;
                if (dice_run(&plan, &context, NULL, &output, &fault)) return 1;
                printf("%.9g\\n", y);
            }
        }"""
    drawn = [np.float32(line) for line in printed_by(program, tmp_path, project)]
    assert len(set(drawn)) == 4
    seeded = onnxcc.compile(model, seed=5)
    assert drawn[2:] == [seeded.run({})["y"][0] for _ in range(2)]


def test_a_project_works_as_a_shared_library(sorter, tmp_path):
    folder, library = sorter.folder, tmp_path / "libsorter.so"
    output_of(
        "gcc",
        "-fPIC",
        "-shared",
        "-march=native",
        "sorter.c",
        "sorter_weights.c",
        "-o",
        library,
        cwd=folder,
    )
    output_of("gcc", "selftest.c", library, "-lm", "-o", tmp_path / "selftest", cwd=folder)
    assert "passed" in output_of(tmp_path / "selftest")
