/* An interpreter whose table holds differences of labels. */
#include "check.h"

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static const int gap[] = {0, &&mul - &&add, &&turn - &&add, &&fold - &&add, &&odd - &&add};
#define NEXT if (!rounds--) return sum; goto *(&&add + gap[(sum >> 3) % (4 + rare)])
    NEXT;
add: sum += 41; NEXT;
mul: sum = sum * 29 + 1; NEXT;
turn: sum = sum << 9 | sum >> 55; NEXT;
fold: sum ^= sum >> 7 ^ rounds; NEXT;
odd: sum = -sum; NEXT;
}

MAIN(run)
