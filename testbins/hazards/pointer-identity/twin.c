/* A function with the same instructions as `in_prog` in another file;
   the language promises that their addresses differ. */
#include "check.h"

u64 twin(u64 x) { return x * 29 + 7; }
