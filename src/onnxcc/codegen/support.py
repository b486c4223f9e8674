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
    struct { int64_t offset, room, used; } slot[$slots];
    uint32_t iterations;
} state;

static ${name}_status fail(${name}_fault *fault, ${name}_status status, const char *message,
        int64_t check, int count, const int64_t *values) {
    fault->message = message;
    fault->check = check;
    for (int k = 0; k < count; k++) fault->values[k] = values[k];
    return status;
}

const char *${name}_status_text(${name}_status status) {
    switch (status) {
    case ${NAME}_OK: return "success";
    case ${NAME}_BAD_INPUT: return "the model cannot take these inputs";
    case ${NAME}_SMALL_ARENA: return "the arena is too small";
    case ${NAME}_TOO_LARGE: return "a tensor is too large";
    case ${NAME}_INTERRUPTED: return "interrupted";
    case ${NAME}_OVER_CAPACITY: return "a capacity is exceeded";
    }
    return "unknown status";
}

char *${name}_fault_text(const ${name}_fault *fault, char *text, size_t room) {
    const int64_t *value = fault->values, *const end = value + sizeof fault->values / sizeof *value;
    size_t length = 0;
    for (const char *next = fault->message; *next; next++) {
        char reversed[20];
        int count = 0;
        if (next[0] == '{' && next[1] == '}' && value < end) {
            uint64_t rest = *value < 0 ? 0 - (uint64_t)*value : (uint64_t)*value;
            do reversed[count++] = (char)('0' + rest % 10); while (rest /= 10);
            if (*value++ < 0) reversed[count++] = '-';
            next++;
        } else {
            reversed[count++] = *next;
        }
        while (count > 0 && length + 1 < room) text[length++] = reversed[--count];
    }
    if (room > 0) text[length] = 0;
    return text;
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
/* Closes the gaps between the slots, and then opens one so that `slot` holds `bytes`. */
static void compact(state *s, int slot, int64_t bytes) {
    int64_t top = s->plan->least_arena_bytes;
    for (;;) {
        int lowest = -1;
        for (int k = 0; k < $slots; k++)
            if (s->slot[k].used && s->slot[k].offset >= top
                    && (lowest < 0 || s->slot[k].offset < s->slot[lowest].offset)) lowest = k;
        if (lowest < 0) break;
        memmove(s->arena + top, s->arena + s->slot[lowest].offset, (size_t)s->slot[lowest].used);
        s->slot[lowest].offset = top;
        top += s->slot[lowest].used;
    }
    if (!s->slot[slot].used) s->slot[slot].offset = top;
    const int64_t end = s->slot[slot].offset + s->slot[slot].used, more = bytes - s->slot[slot].used;
    memmove(s->arena + end + more, s->arena + end, (size_t)(top - end));
    for (int k = 0; k < $slots; k++) {
        if (k != slot && s->slot[k].used && s->slot[k].offset >= end) s->slot[k].offset += more;
        s->slot[k].room = s->slot[k].used;
    }
    s->slot[slot].room = bytes;
}

/* Finds a slot room above the planned buffers, in the lowest gap between the other slots. It fails
 * only if the slots do not fit side by side. With `keep`, what the slot holds moves with it. */
static ${name}_status reserve(state *s, int slot, int64_t bytes, int keep) {
    if (bytes > TOO_LARGE) return fail(s->fault, ${NAME}_TOO_LARGE, "$too_large", -1, 0, NULL);
    if (!keep) s->slot[slot].used = 0;
    if (bytes > s->slot[slot].room) {
        const int64_t room = keep ? max64(bytes, 2 * s->slot[slot].room) : bytes;
        int64_t at = s->plan->least_arena_bytes, needed = at + bytes + $slack;
        for (int k = 0; k < $slots; k++) needed += k == slot ? 0 : s->slot[k].used;
        if (needed > s->context->arena_bytes)
            return fail(s->fault, ${NAME}_SMALL_ARENA, "$small_arena", -1, 1, &needed);
        for (int k = 0; k < $slots; k++) {
            const int64_t start = s->slot[k].offset, end = start + s->slot[k].room;
            if (k != slot && start < end && start < at + room && at < end) at = end, k = -1;
        }
        if (at + room + $slack > s->context->arena_bytes) {
            compact(s, slot, bytes);
        } else {
            memmove(s->arena + at, s->arena + s->slot[slot].offset, (size_t)s->slot[slot].used);
            s->slot[slot].offset = at;
            s->slot[slot].room = room;
        }
    }
    s->slot[slot].used = bytes;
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


def header(name: str, details: str = "", **lengths: int) -> str:
    """`details` is C that tells of one model in particular."""
    text = (resources.files(__package__) / "model.h.in").read_text()
    return _filled(text, name, details=details, **lengths)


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
