#define COUNTED in_libplugin
#include "../crowd/work.h"

void plugin_work(u64 rounds, void (*each)(void)) { work(rounds, each); }
