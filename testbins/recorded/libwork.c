unsigned long in_library(unsigned long sum) {
    for (int i = 0; i < 50; i++) sum = sum & 1 ? 3 * sum + 1 : sum / 2 + i;
    return sum;
}
