/* Has relocations for labels and for functions, and needs no other library. */
static unsigned twice(unsigned x) { return 2 * x + 1; }
static unsigned third(unsigned x) { return x / 3 + 7; }
static unsigned (*volatile const steps[])(unsigned) = {twice, third};

unsigned start(unsigned rounds) {
    static void *const labels[] = {&&add, &&call, &&turn};
    unsigned sum = 1;
#define NEXT if (!rounds--) return sum; goto *labels[(sum + rounds) % 3]
    NEXT;
add: sum += 41; NEXT;
call: sum = steps[rounds & 1](sum); NEXT;
turn: sum = sum << 9 | sum >> 23; NEXT;
}
