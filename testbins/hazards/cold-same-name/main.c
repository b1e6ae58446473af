/* Three files each hold a static `work` with a `work.cold` part, and two of the files share
   a base name, so neither symbol names nor file symbols say which part belongs to which parent. */
//# moves: work
#include "check.h"

u64 first(u64, int), left(u64, int), right(u64, int);
u64 notes;
__attribute__((cold)) NOINLINE u64 note(u64 x) { notes++; return x * 7 + 1; }

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) sum = right(left(first(sum + i, 0), 0), 0);
    CHECK(notes == 0);
    if (FULL) {
        for (int i = 0; i < 1000; i++) sum = right(left(first(sum + i, 1), 1), 1);
        CHECK(notes == 3000);
    }
    printf("%016lx\n", sum);
}
