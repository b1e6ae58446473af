// Compiled twice, with CALLER defined as `first` and as `second`.
static __attribute__((noipa)) unsigned twin(unsigned x) {
  while (x & 3)
    x = x * 5 + 1;
  return x >> 2;
}

unsigned CALLER(unsigned rounds) {
  unsigned sum = 0;
  for (unsigned i = 0; i < rounds; i++)
    sum += twin(i);
  return sum;
}
