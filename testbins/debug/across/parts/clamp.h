// Only the callees' unit knows this file.
namespace limits {
static inline __attribute__((always_inline)) int clamp(int raw) {
    sink = raw; // CLAMP
    return (raw + sink) & 255;
}
} // namespace limits
