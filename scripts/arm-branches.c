/* A plug-in for qemu-aarch64 that counts the instructions, taken branches and cache lines of code of a run.

   Emulation goes block by block, so a branch was taken when a block does not start where the last one ended. Only
   the program itself counts, not its libraries: `code=START-END-START-END` gives its addresses and those of its new
   code. Debian ships no header for plug-ins, so the few functions are declared here. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

struct tb;
struct insn;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct tb *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct tb *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_atexit_cb(uint64_t, void (*)(uint64_t, void *), void *);
size_t qemu_plugin_tb_n_insns(const struct tb *);
uint64_t qemu_plugin_tb_vaddr(const struct tb *);
struct insn *qemu_plugin_tb_get_insn(const struct tb *, size_t);
const void *qemu_plugin_insn_data(const struct insn *);

int qemu_plugin_version = 1;

enum kind { JUMP, CALL_OR_RETURN, ELSEWHERE, KINDS };
struct block { uint64_t start, end, runs; enum kind kind; struct block *older; };

static uint64_t low, high, new_low, new_high, instructions, new_instructions, taken[KINDS];
static struct block *newest;
static const struct block *last = &(struct block){.kind = ELSEWHERE};

static void run(unsigned processor, void *data) {
    struct block *block = data;
    block->runs++;
    uint64_t count = block->kind == ELSEWHERE ? 0 : (block->end - block->start) / 4;
    taken[last->kind] += block->start != last->end;
    instructions += count;
    new_instructions += new_low <= block->start && block->start < new_high ? count : 0;
    last = block;
}

static void translate(uint64_t id, struct tb *tb) {
    size_t count = qemu_plugin_tb_n_insns(tb);
    uint64_t start = qemu_plugin_tb_vaddr(tb);
    uint32_t word = *(const uint32_t *)qemu_plugin_insn_data(qemu_plugin_tb_get_insn(tb, count - 1));
    int is_call = word >> 26 == 0x25 || word >> 16 == 0xd63f, is_return = word >> 16 == 0xd65f;
    struct block *block = malloc(sizeof *block);
    enum kind kind = start < low || start >= high ? ELSEWHERE : is_call || is_return ? CALL_OR_RETURN : JUMP;
    *block = (struct block){start, start + 4 * count, 0, kind, newest};
    if (kind != ELSEWHERE) newest = block;
    qemu_plugin_register_vcpu_tb_exec_cb(tb, run, 0, block);
}

static int hotter_first(const void *one, const void *other) {
    uint64_t a = *(const uint64_t *)one, b = *(const uint64_t *)other;
    return (a < b) - (a > b);
}

/* The hot lines are the fewest that hold 99% of the executed instructions. */
static void report(uint64_t id, void *data) {
    uint64_t count = (high - low) / 64 + 64, *heat = calloc(count, sizeof *heat), lines = 0, hot_lines = 0;
    for (struct block *block = newest; block; block = block->older)
        for (uint64_t at = block->start; at < block->end; at += 4) heat[(at - low) / 64] += block->runs;
    qsort(heat, count, sizeof *heat, hotter_first);
    for (uint64_t sum = 0; lines < count && heat[lines]; sum += heat[lines++]) hot_lines += 100 * sum < 99 * instructions;
    fprintf(stderr, "counted %lu %lu %lu %lu %lu %lu\n", instructions, new_instructions, taken[JUMP],
            taken[CALL_OR_RETURN], lines, hot_lines);
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    if (argc != 1 || sscanf(argv[0], "code=%lx-%lx-%lx-%lx", &low, &high, &new_low, &new_high) != 4) return 1;
    qemu_plugin_register_vcpu_tb_trans_cb(id, translate);
    qemu_plugin_register_atexit_cb(id, report, NULL);
    return 0;
}
