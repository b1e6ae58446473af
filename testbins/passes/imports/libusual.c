unsigned long imported(unsigned long x) { return x * 29 + 1; }
