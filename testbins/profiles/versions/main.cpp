// Two releases of one program: the second is built with -DNEXT.
#include <cstdio>

#define KEEP __attribute__((noipa))
#ifdef NEXT
#define RELEASE(before, after) after
#else
#define RELEASE(before, after) before
#endif

volatile unsigned sink;

extern "C" {
KEEP void rare() { sink = 0x1234; }
KEEP void usual() { sink = 0x5678; }
KEEP void never() { puts("never"); }
KEEP void added() { sink = sink * 7; }

// Gains a branch and a call.
KEEP void edited(unsigned i) {
  RELEASE(, added(); if (sink == 0x7777777) sink = 1);
  if (i % 100 == 7)
    rare();
  else
    usual();
  if (i > 5000)
    never();
  sink = i;
}

KEEP unsigned RELEASE(old_name, new_name)(unsigned x) {
  for (unsigned k = 0; k < (x & 7); k++)
    sink = (sink ^ 0x9e3779b9) * 31 + k;
  return x / 13;
}

// Stand-ins for what a compiler does when it clones a function in one build and not in the next.
#ifdef NEXT
KEEP void cloned(unsigned x) { sink = x % 7; }
#define first_clone cloned
#define second_clone cloned
#else
void first_clone(unsigned) asm("cloned.constprop.0"), second_clone(unsigned) asm("cloned.isra.0");
KEEP void first_clone(unsigned x) { sink = x % 7; }
KEEP void second_clone(unsigned x) { sink = x % 7; }
#endif

// Different functions with one stem, whose numbers change places.
void private_hot() asm(RELEASE("private.lto_priv.0", "private.lto_priv.1"));
void private_cool() asm(RELEASE("private.lto_priv.1", "private.lto_priv.0"));
KEEP void private_hot() { sink = sink / 3 + 100; }
KEEP void private_cool() { sink = (sink << 9) ^ 0x4444; }

void promoted() asm(RELEASE("promoted.llvm.123", "promoted.llvm.456"));
KEEP void promoted() { sink = 9; }
}

// Reached only through pointers, and rewritten beyond recognition: the base name is all that is left.
namespace RELEASE(before, after) {
KEEP void tokenize(RELEASE(int, long) x) { sink = RELEASE(x, x * x / 1001 + sink % 77); }
KEEP void get(RELEASE(int, long) x) { sink = RELEASE(x + 1, x * x / 3003 + sink % 99); }
}
namespace other {
KEEP void get(long) { puts("never"); }
}
void (*volatile pointers[])(RELEASE(int, long)) = {RELEASE(before, after)::tokenize, RELEASE(before, after)::get};

int main() {
  for (unsigned i = 0; i < 1000; i++) {
    edited(i);
    RELEASE(old_name, new_name)(i);
    first_clone(i);
    private_hot();
    pointers[0](i);
    if (i % 4 == 0) {
      second_clone(i);
      private_cool();
      promoted();
      pointers[1](i);
    }
  }
  puts("done");
}
