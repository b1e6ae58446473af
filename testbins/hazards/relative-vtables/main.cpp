/* Virtual calls through tables of 32-bit offsets (where the compiler offers them),
   including short thunks that adjust `this` for a second base class. */
//# flags: -fno-rtti
//# flags if clang: -fexperimental-relative-c++-abi-vtables
//# skip if arm+clang+bfd: GNU ld lacks the relocation
#include "check.h"

struct Op { virtual u64 apply(u64 x) const { return x + 41; } };
struct Tag { virtual u64 tag() const { return 1; } };
struct Scale : Op, Tag {
    u64 by = 29;
    NOINLINE u64 apply(u64 x) const override { return x * by; }
    NOINLINE u64 tag() const override { return by; }
};
struct Fold : Op, Tag {
    u64 by = 7;
    NOINLINE u64 apply(u64 x) const override { return x ^ x >> by; }
    NOINLINE u64 tag() const override { return by + 100; }
};
static Op op;
static Tag tag;
static Scale scale;
static Fold fold;
static Op *volatile ops[] = {&op, &scale, &fold};
static Tag *volatile tags[] = {&tag, &scale, &fold};

static NOINLINE u64 run(u64 sum, int kinds, int n) {
    for (int i = 0; i < n; i++) {
        int k = i % kinds;
        u64 next = ops[k]->apply(sum) + tags[k]->tag();
        CHECK(next == (k == 0 ? sum + 42 : k == 1 ? sum * 29 + 29 : (sum ^ sum >> 7) + 107));
        sum = next;
    }
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = run(1, 2, 200000);
    if (FULL) sum = run(sum, 3, 1000);
    printf("%016lx\n", sum);
}
