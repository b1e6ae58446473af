// A clean-up fails while an exception is in flight, and D chains the second to the first. Garbage piles up meanwhile.
import core.stdc.stdio;

__gshared int failing;
pragma(inline, false) void write(int round) { if (round == failing) throw new Exception("write failed"); }
pragma(inline, false) void close(int round) { if (round == failing) throw new Exception("close failed"); }

pragma(inline, false) int save(int round) {
    try {
        scope (exit) close(round);
        write(round);
    } catch (Exception caught) {
        for (Throwable each = caught; each; each = each.next) printf("%.*s\n", cast(int) each.msg.length, each.msg.ptr);
    }
    return cast(int) new int[failing < 0 ? 1 : 500].length;
}

void main(string[] arguments) {
    failing = arguments.length > 1 ? 500 : -1;
    long sum;
    foreach (round; 0 .. 20_000) sum += save(round);
    printf("%ld\n", sum);
}
