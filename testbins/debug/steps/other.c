// A second unit, whose offsets shift when the first grows. Its `factor` is another variable than that of main.c.
static volatile int factor = 11;
extern volatile int sink;

struct box { int content; };

// Inlined with a pointer to a variable that has no address, which GCC describes by an offset into .debug_info.
static inline __attribute__((always_inline)) int open_box(const struct box *box) {
    sink = box->content; // BOX
    return box->content ^ factor;
}

__attribute__((noinline)) int other(int value) {
    struct box box = {value + 1};
    return open_box(&box) % 13;
}
