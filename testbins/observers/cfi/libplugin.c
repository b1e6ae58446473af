static int twice(int value) { return 2 * value; }
void *handler(void) { return twice; }
