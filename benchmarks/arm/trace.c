/* A plug-in for QEMU 7 and 8 that profiles the last lap of a program. A lap lies between two calls
 * of one system call.
 *
 *     qemu-aarch64 -plugin trace.so,lap=SYSCALL,cache=BYTES,report=FILE PROGRAM
 *
 * The report's first line has the bytes that moved between memory and a cache of that size. Each
 * other line is a block of code: how often it ran, and then its instructions in hexadecimal.
 */
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions do not install qemu-plugin.h. */
int qemu_plugin_version = 1;
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void *callback);
void qemu_plugin_register_vcpu_tb_exec_inline(void *block, int op, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_mem_cb(void *instruction, void *callback, int flags, int rw, void *);
size_t qemu_plugin_tb_n_insns(void *block);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
const void *qemu_plugin_insn_data(void *instruction);
bool qemu_plugin_mem_is_store(uint32_t access);
enum { INLINE_ADD = 0, NO_REGISTERS = 0, LOADS_AND_STORES = 3 };

enum { LINE_BYTES = 64, WAYS = 16 };

typedef struct Block {
    struct Block *earlier;
    uint64_t runs;
    size_t length;
    uint32_t instructions[];
} Block;

typedef struct {
    uint64_t number, last_use;
    bool dirty;
} Line;

static Block *newest;
static Line *lines;
static uint64_t set_mask, accesses, moved_lines;
static int64_t lap_call;
static char *report;

/* A write-back cache that evicts the least recently used line of a set. */
static void access_memory(unsigned cpu, uint32_t access, uint64_t address, void *data) {
    const uint64_t number = address / LINE_BYTES;
    Line *const set = lines + (number & set_mask) * WAYS, *line = set;
    while (line < set + WAYS && line->number != number) line++;
    if (line == set + WAYS) {
        line = set;
        for (Line *other = set; other < set + WAYS; other++)
            if (other->last_use < line->last_use) line = other;
        moved_lines += line->dirty ? 2 : 1;
        *line = (Line){.number = number};
    }
    line->last_use = ++accesses;
    line->dirty |= qemu_plugin_mem_is_store(access);
}

static void translate(uint64_t id, void *code) {
    const size_t length = qemu_plugin_tb_n_insns(code);
    Block *const block = malloc(sizeof(Block) + length * sizeof(uint32_t));
    *block = (Block){.earlier = newest, .length = length};
    newest = block;
    qemu_plugin_register_vcpu_tb_exec_inline(code, INLINE_ADD, &block->runs, 1);
    for (size_t k = 0; k < length; k++) {
        void *const instruction = qemu_plugin_tb_get_insn(code, k);
        memcpy(&block->instructions[k], qemu_plugin_insn_data(instruction), sizeof(uint32_t));
        qemu_plugin_register_vcpu_mem_cb(instruction, access_memory, NO_REGISTERS,
                                         LOADS_AND_STORES, NULL);
    }
}

static void call_system(uint64_t id, unsigned cpu, int64_t number, ...) {
    if (number != lap_call) return;
    FILE *const file = fopen(report, "w");
    if (!file) abort();
    fprintf(file, "%" PRIu64, moved_lines * LINE_BYTES);
    moved_lines = 0;
    for (Block *block = newest; block; block = block->earlier) {
        if (!block->runs) continue;
        fprintf(file, "\n%" PRIu64, block->runs);
        for (size_t k = 0; k < block->length; k++) fprintf(file, " %" PRIx32, block->instructions[k]);
        block->runs = 0;
    }
    fclose(file);
}

int qemu_plugin_install(uint64_t id, const void *info, int count, char **options) {
    uint64_t cache_bytes;
    if (count != 3 || sscanf(options[0], "lap=%" SCNd64, &lap_call) != 1
        || sscanf(options[1], "cache=%" SCNu64, &cache_bytes) != 1
        || sscanf(options[2], "report=%m[^\n]", &report) != 1)
        return -1;
    lines = calloc(cache_bytes / LINE_BYTES, sizeof(Line));
    set_mask = cache_bytes / LINE_BYTES / WAYS - 1;
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    qemu_plugin_register_vcpu_syscall_cb(id, call_system);
    return 0;
}
