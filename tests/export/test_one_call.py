"""With fixed sizes, one call runs the model, and a target without threads has no dispatch."""

import re

import numpy as np
import pytest
from text_models import floats, parse, run
from toolchains import CORTEX, STRICT, classifier, detections, detector, needs, output_of

import onnxcc

pytestmark = needs("make", "gcc")


def printed_by(project, text):
    project.make("CC=gcc", STRICT, "libmodel.a")
    source = project.folder / "main.c"
    source.write_text('#include <stdio.h>\n#include "model.h"\n' + text)
    output_of("gcc", "-Wall", "-Werror", source, "libmodel.a", "-lm", cwd=project.folder)
    return output_of(project.folder / "a.out").split()


def array(name, values):
    return f"static const float {name}[] = {{{', '.join(map(str, values.flat))}}};"


@pytest.mark.parametrize("target", ["scalar", "host"])
def test_one_call_at_any_address(target, tmp_path):
    model, x = classifier("1, 3, 6, 5"), floats(1, 3, 6, 5)
    project = onnxcc.export(model, tmp_path, target=target, check=False)
    printed = printed_by(
        project,
        array("x", x)
        + """static struct { char odd; model_arena arena; } memory;
        int main(void) {
            float y[5], rounded[5];
            if (model_infer(&memory.arena, x, y, rounded)) return 1;
            for (int k = 0; k < 5; k++) printf("%.9g\\n", y[k]);
        }""",
    )
    np.testing.assert_allclose(np.float32(printed), run(model, x=x)[0][0], atol=1e-5)


def test_one_call_gives_an_output_that_is_sized_by_the_data(tmp_path):
    feed, sizes = detections(9, 4), "boxes[1,9,4],scores[1,1,9]"
    project = onnxcc.export(detector(), tmp_path, target="scalar", input=sizes, check=False)
    printed = printed_by(
        project,
        "".join(array(*pair) for pair in feed.items())
        + """static model_arena arena;
        int main(void) {
            model_tensor kept;
            float next[2];
            if (model_infer(&arena, boxes, scores, state, &kept, next)) return 1;
            const int64_t *rows = kept.data;
            for (int k = 0; k < 3 * kept.shape[0]; k++) printf("%d ", (int)rows[k]);
        }""",
    )
    assert list(map(int, printed)) == list(run(detector(), **feed)[0].flat)


def test_one_thread_keeps_the_hooks_and_the_checks(tmp_path):
    project = onnxcc.export(classifier("1, 3, 6, 5"), tmp_path, target="scalar", check=False)
    printed = printed_by(
        project,
        """static _Alignas(MODEL_ALIGNMENT) char arena[MODEL_MAX_ARENA_BYTES];
        static float x[90], y[2][5];
        static void finished(void *last, int step) { *(int *)last = step; }
        static int interrupted(void *last) { return *(int *)last == 2; }
        int main(void) {
            model_tensor input = {x, {1, 3, 6, 5}}, outputs[] = {{y[0]}, {y[1]}};
            model_plan plan;
            model_fault fault;
            int last = -1;
            char text[99];
            model_make_plan(&plan, 1, &input, outputs, &fault);
            model_context context = {model_weights, arena, plan.arena_bytes};
            context.finished = finished, context.interrupted = interrupted, context.user = &last;
            puts(model_status_text(model_run(&plan, &context, &input, outputs, &fault)));
            printf("%d %d\\n", last, plan.arena_bytes == sizeof arena);
            input.shape[2] = INT64_MIN;
            model_make_plan(&plan, 1, &input, outputs, &fault);
            puts(model_fault_text(&fault, text, sizeof text));
        }""",
    )
    assert " ".join(printed) == f'interrupted 2 1 input "x" needs 6 on axis 2 and has {-(2**63)}'


def test_sizes_that_vary_have_no_such_call(tmp_path):
    onnxcc.export(classifier(), tmp_path, check=False)
    assert "model_infer" not in (tmp_path / "model.h").read_text()


@needs(*CORTEX)
def test_the_fixed_c_of_a_microcontroller_is_small_and_calls_no_arithmetic(tmp_path):
    model = parse("g (int8[2, 8] x) => (int8[8, 2] y) { y = Transpose(x) }")
    onnxcc.export(model, tmp_path, target="cortex-m4", check=False).make(STRICT, "model.o")
    assert not re.search("aeabi|launch", output_of("arm-none-eabi-nm", tmp_path / "model.o"))
    assert int(output_of("arm-none-eabi-size", tmp_path / "model.o").split()[6]) < 1700
