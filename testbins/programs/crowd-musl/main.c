//# driver: musl-gcc
//# flags: -static
#define WITHOUT_FILTERS
#include "../crowd/main.c"
