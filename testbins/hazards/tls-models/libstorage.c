/* Thread-local variables of every model that a library may use. */
#include "check.h"

__thread u64 general = 3;
static __thread u64 local_one = 5, local_two = 7;
__attribute__((tls_model("initial-exec"))) __thread u64 initial = 11;

u64 stir(u64 x, int rare) {
    if (rare) local_two += general ^ x;
    general += x;
    initial ^= general;
    return initial + (local_one += 2) + local_two;
}
