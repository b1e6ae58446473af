//# sources: programs/crowd
//# flags: -pthread -DLIBRARIES
//# libs: -llinked
#define COUNTED in_liblinked
#include "../crowd/work.h"

void linked_work(u64 rounds, void (*each)(void)) { work(rounds, each); }
