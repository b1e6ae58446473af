/* Built without unwind tables, and stripped. */
unsigned long hot(unsigned long sum, unsigned long rounds) {
    while (rounds--) sum = rounds % 3 ? sum * 5 + rounds : sum / 3;
    /* Most of the code. */
    __asm__ volatile(".rept 600\nnop\n.endr");
    return sum;
}
