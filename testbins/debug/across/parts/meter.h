extern volatile int sink;

namespace tools {
struct Meter {
    int scale;
    int read(int amount);
};
} // namespace tools

extern "C" int plain(int value);
