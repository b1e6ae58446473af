#include "work.h"

WORK(NAME, FACTOR)
