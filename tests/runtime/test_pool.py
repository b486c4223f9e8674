"""The pool of threads on cores of unequal speed, which a clock of each thread's own stands for."""

from importlib import resources

import pytest
from toolchains import needs, output_of

pytestmark = needs("gcc")

# Worker 3 is slow for 60 steps, and then as quick as the others. A piece waits until each of the
# four has begun one, so that all of them are timed however busy the machine is.
PROGRAM = """#define clock_gettime mock_clock
#include "pool.c"
#include <stdio.h>
#include <stdlib.h>

static __thread long now = 1;
static int slowness, waits, begun, done[4], times_done[32];

int mock_clock(clockid_t clock, struct timespec *time) {
    *time = (struct timespec){0, now};
    return 0;
}

static void piece(void *step, int64_t index, int worker) {
    if (!done[worker]++) ADD(begun, 1);
    while (waits && LOAD(begun) < 4) sched_yield();
    ADD(times_done[index], 1);
    now += worker == 3 ? 10000 * slowness : 10000;
}

static onnxcc_pool pool;

static void steps(int count, int pieces, int waiting) {
    int most = 0;
    for (waits = waiting; count--;) {
        begun = 0;
        memset(done, 0, sizeof done);
        memset(times_done, 0, sizeof times_done);
        onnxcc_pool_run(&pool, piece, NULL, pieces);
        for (int k = 0; k < pieces; k++) if (times_done[k] != 1) exit(1);
        if (done[3] > most) most = done[3];
    }
    printf("%d %d\\n", onnxcc_pool_uneven(&pool), most);
}

int main(int argc, char **argv) {
    onnxcc_pool_start(&pool, 4);
    slowness = atoi(argv[1]);
    steps(60, 32, 1);
    steps(10, 32, 0);
    steps(10, 4, 0);
    slowness = 1;
    steps(20, 32, 1);
    onnxcc_pool_stop(&pool);
}"""


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    (folder / "main.c").write_text(PROGRAM)
    glue = resources.files("onnxcc.runtime") / "glue"
    output_of("gcc", "-O1", f"-I{glue}", "main.c", "-pthread", cwd=folder)

    def run(slowness):
        lines = output_of(folder / "a.out", str(slowness)).splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    return run


def test_a_slow_core_gets_no_more_than_it_can_finish_in_time(simulate):
    (uneven, _), (_, of_many), (_, of_few), (still_uneven, _) = simulate(3)
    assert uneven
    assert 3 * of_many <= 10  # the others have 10, 10 and 9 of the 32 pieces
    assert of_few == 0
    assert not still_uneven


def test_equal_cores_are_never_taken_for_uneven(simulate):
    assert not any(uneven for uneven, _ in simulate(1))
