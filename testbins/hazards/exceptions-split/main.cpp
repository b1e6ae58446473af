/* Exceptions whose call sites and landing pads fall on different sides of a hot/cold split,
   with destructors, rethrow, typed handlers and arguments pushed on the stack at the throwing call. */
//# moves: _Z6middlemi _Z3runmim
#include "check.h"

struct Small { u64 v; };
struct Large : Small { u64 w; };
static long live;
static u64 trail;
struct Guard {
    u64 id;
    explicit Guard(u64 i) : id(i) { live++; }
    ~Guard() { live--; trail = trail * 3 + id; }
};

NOINLINE u64 thrower(u64 i, int mode, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) {
    Guard g(1);
    if (i % 128 == 5) throw Small{i};
    if (mode && i % 7 == 1) throw Large{{i}, a + f};
    if (mode && i % 7 == 2) throw (int)e;
    return i + a + b + c + d + e + f;
}

NOINLINE u64 middle(u64 i, int mode) {
    Guard g(2);
    try {
        u64 r = thrower(i, mode, 1, i, 3, i >> 1, i & 15, i * 3);
        if (mode) {
            Guard h(3);
            r += thrower(i + 1, mode, r, 2, i, 4, 5, r);
        }
        return r;
    } catch (Large &l) {
        if (l.v & 1) throw;
        return l.w;
    }
}

NOINLINE u64 run(u64 sum, int mode, u64 n) {
    for (u64 i = 0; i < n; i++) {
        try { sum = sum * 31 + middle(i, mode); }
        catch (Small &s) { sum += s.v; }
        catch (int e) { sum ^= e; }
        CHECK(live == 0);
    }
    return sum + trail;
}

MAIN(run)
