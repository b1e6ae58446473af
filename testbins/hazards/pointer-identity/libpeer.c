/* A shared library that compares function pointers with the executable's, and whose
   own `hook` is overridden by the executable, so calls to it must not be bound inside. */
#include "check.h"

typedef u64 Op(u64);
Op in_prog, rare_in_prog;
u64 in_lib(u64 x) { return x * 13 + 1; }
__attribute__((weak)) u64 hook(u64 x) { return x; }
u64 through_hook(u64 x) { return hook(x) + 1; }
int which(Op *f) { return f == in_prog ? 1 : f == in_lib ? 2 : f == rare_in_prog ? 3 : 0; }
