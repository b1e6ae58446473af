// Two static functions with the same name and the same code, which only their callers tell apart.
#include <stdio.h>

unsigned first(unsigned rounds), second(unsigned rounds);

int main(void) { printf("%u\n", first(300) + second(20)); }
