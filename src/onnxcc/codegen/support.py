"""The fixed C around the steps: the state of a run, sharing work out, and room for late buffers."""

from __future__ import annotations

from importlib import resources
from string import Template

from onnxcc import limits
from onnxcc.emit.function import ALIGNMENT, PARAMETERS

_STATE = """\
typedef void step_function($parameters);

typedef struct {
    const ${name}_plan *plan;
    const ${name}_context *context;
    const ${name}_tensor *inputs;
    ${name}_tensor *outputs;
    ${name}_fault *fault;
    char *arena;
    const char *weights;
    int64_t size[$sizes];
    struct { int64_t offset, room; } slot[$slots];
    uint32_t iterations;
} state;

static ${name}_status fail(${name}_fault *fault, ${name}_status status, const char *message,
        int64_t check, int count, const int64_t *values) {
    fault->message = message;
    fault->check = check;
    for (int k = 0; k < count; k++) fault->values[k] = values[k];
    return status;
}
"""

_FUNCTIONS = {
    "bytes_of": """\
/* The aligned size of a buffer, or a number above TOO_LARGE. */
#define TOO_LARGE INT64_C($most_bytes)
static int64_t bytes_of(int64_t bytes, int rank, const int64_t *shape) {
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] <= 0) return 0;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] > $most_size || bytes > TOO_LARGE / shape[axis]) return 2 * TOO_LARGE;
        bytes *= shape[axis];
    }
    return (bytes + $alignment - 1) / $alignment * $alignment;
}
""",
    "reserve": """\
/* Finds a slot room above the planned buffers, in the lowest gap between the other slots. */
static ${name}_status reserve(state *s, int slot, int64_t bytes, int keep) {
    if (bytes <= s->slot[slot].room) return ${NAME}_OK;
    if (bytes > TOO_LARGE) return fail(s->fault, ${NAME}_TOO_LARGE, "$too_large", -1, 0, NULL);
    const int64_t room = keep && bytes < 2 * s->slot[slot].room ? 2 * s->slot[slot].room : bytes;
    int64_t at = s->plan->least_arena_bytes;
    for (int k = 0; k < $slots; k++) {
        const int64_t start = s->slot[k].offset, end = start + s->slot[k].room;
        if (k != slot && start < at + room && at < end) at = end, k = -1;
    }
    const int64_t needed = at + room + $slack;
    if (needed > s->context->arena_bytes)
        return fail(s->fault, ${NAME}_SMALL_ARENA, "$small_arena", -1, 1, &needed);
    if (keep) memmove(s->arena + at, s->arena + s->slot[slot].offset, (size_t)s->slot[slot].room);
    s->slot[slot].offset = at;
    s->slot[slot].room = room;
    return ${NAME}_OK;
}
""",
    "launch": """\
typedef struct {
    step_function *function;
    void *const *buffers;
    const int64_t *sizes;
    char *scratch;
    int64_t scratch_bytes, work, grain, pieces;
} job;

static void do_piece(void *step, int64_t index, int worker) {
    const job *j = step;
    const int64_t groups = j->work / j->grain;
    j->function(j->buffers, j->sizes, groups * index / j->pieces * j->grain,
            groups * (index + 1) / j->pieces * j->grain, j->scratch + worker * j->scratch_bytes);
}

/* Runs a step of `work` units, each of about `cycles`. Units come in groups of `grain` that repeat
 * some preparation when they are split, which is done only if there are too few groups to go round. */
static void launch(state *s, int number, step_function *function, void *const *buffers,
        const int64_t *sizes, int64_t work, int64_t grain, int64_t cycles, int64_t scratch,
        int64_t scratch_bytes) {
    const ${name}_context *context = s->context;
    const int64_t threads = context->parallel ? s->size[0] : 1;
    const int64_t worthwhile = threads > 1 ? work * cycles / $piece_cycles : 0;
    if (work < 2 || worthwhile < 2) {
        if (work > 0) function(buffers, sizes, 0, work, s->arena + scratch);
    } else {
        const int64_t groups = work / grain;
        const int split = grain > 1 && groups < 6 * threads && groups % threads != 0;
        job j = {function, buffers, sizes, s->arena + scratch, scratch_bytes, work, split ? 1 : grain, 0};
        j.pieces = min64(min64(worthwhile, work / j.grain), split ? threads : 16 * threads);
        context->parallel(context->pool, do_piece, &j, j.pieces);
    }
    if (context->finished) context->finished(context->user, number);
}
""",
}

TOO_LARGE = f"a tensor would pass the limit of {limits.MAX_TENSOR_BYTES:,} bytes or {limits.MAX_SIZE:,} on an axis"
SMALL_ARENA = "the arena is too small: at least {} bytes are needed"


def _filled(text: str, name: str, **values: object) -> str:
    return Template(text).substitute(name=name, NAME=name.upper(), alignment=ALIGNMENT, **values)


def header(name: str, **values: int) -> str:
    return _filled((resources.files(__package__) / "model.h.in").read_text(), name, **values)


def support(name: str, code: str, sizes: int, slots: int, slack: int) -> str:
    """The parts that `code` calls."""
    return _filled(
        "\n".join(
            [_STATE, *(text for function, text in _FUNCTIONS.items() if f"{function}(" in code)]
        ),
        name,
        parameters=PARAMETERS,
        sizes=sizes,
        slots=max(slots, 1),
        slack=slack,
        most_bytes=limits.MAX_TENSOR_BYTES,
        most_size=limits.MAX_SIZE,
        too_large=TOO_LARGE,
        small_arena=SMALL_ARENA,
        piece_cycles=8000,  # handing a piece to another thread costs a few hundred
    )
