/* Built without unwind tables, and stripped. */
unsigned long hot(unsigned long sum, unsigned long rounds) {
    while (rounds--) sum = rounds % 3 ? sum * 5 + rounds : sum / 3;
    return sum;
}
