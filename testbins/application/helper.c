#include "work.h"

WORK(helper_work, 37)

int main(int count, char **arguments) { printf("helper %lx\n", helper_work(count > 1 ? atol(arguments[1]) / 4 : 0)); }
