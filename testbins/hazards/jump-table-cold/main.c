/* A jump table with entries in the function's separate .cold part, which has its own unwind entry
   and jumps back; and a second switch that lies wholly in a .cold part. One "cold" case is hot. */
//# moves: pick cold_switch
#include "check.h"

static u64 notes;
__attribute__((cold)) NOINLINE u64 note(u64 x) { notes++; return x * 7 + 1; }

NOINLINE u64 pick(unsigned k, u64 x) {
    u64 y = x;
    switch (k) {
    case 0: y += 41; break;
    case 1: y *= 29; break;
    case 2: y ^= note(x); break;
    case 3: y = -y; break;
    case 4: y ^= y >> 7; break;
    case 5: y += note(x + 5); break;
    case 6: y -= note(~x) * 3; break;
    case 7: y = y << 9 | y >> 55; break;
    default: y++;
    }
    return y * 3 + x;
}

NOINLINE u64 cold_switch(unsigned k, u64 x) {
    u64 y = x;
    if (k >= 5) {
        y = note(x);
        switch (x & 7) {
        case 0: y += 3; break;
        case 1: y *= 5; break;
        case 2: y ^= y >> 3; break;
        case 3: y = -y; break;
        case 4: y += y / 7; break;
        case 5: y <<= 1; break;
        }
    }
    return y * 5 + (x >> 13);
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (unsigned i = 0; i < 200000; i++) sum = cold_switch(i % 5, pick(i % 5, sum + i));
    CHECK(notes == 40000);
    if (FULL) {
        for (unsigned i = 0; i < 900; i++) sum = cold_switch(i % 9, pick(i % 9, sum + i));
        CHECK(notes == 40700);
    }
    printf("%016lx\n", sum);
}
