unsigned long work(unsigned long value) {
    for (int step = 0; step < 100; step++) value = value & 16 ? value * 5 + 1 : value ^ (value >> 3) ^ step;
    return value;
}
