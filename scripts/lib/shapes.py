"""Assembly for programs that repeat one thing very often, to show that no part of relayout is quadratic in it.

Each shape is a function from a count to lines. They define `work`, which stirs the number that it is given.
"""

from collections.abc import Callable, Iterable, Iterator

Lines = Iterator[str]
# The unwind rules of a fragment of `work`.
IN_WORK = ".cfi_adjust_cfa_offset 8\n.cfi_offset %rbx, -16"
# A symbol's name is cut off here once it has been assembled, so that several can have one.
CUT = "_cut_here_"


def function(name: str, body: Iterable[str], unwinding: str = "") -> Lines:
    yield f".text\n.p2align 4\n.type {name}, @function\n{name}:\n.cfi_startproc\n{unwinding}"
    yield from body
    yield f".text\n.cfi_endproc\n.size {name}, .-{name}"


def work(body: Iterable[str], unwinding: str = "") -> Lines:
    """`body` keeps the number in %rbx, and may call `leaf` and `framed`."""
    yield from function("leaf", ["lea 1(%rdi,%rdi,2), %rax\nret"])
    yield from function("framed", ["push %rdi\n.cfi_adjust_cfa_offset 8\npop %rax\n.cfi_adjust_cfa_offset -8\nret"])
    enter = "push %rbx\n.cfi_adjust_cfa_offset 8\n.cfi_offset %rbx, -16\nmov %rdi, %rbx"
    leave = ".Lend: mov %rbx, %rax\npop %rbx\n.cfi_adjust_cfa_offset -8\nret"
    yield from function("work", [enter, *body, leave], unwinding)
    yield '.section steps,"aw"\n.p2align 3\n.quad work, work, work, work\n.section .note.GNU-stack,""'


def call(target: str) -> str:
    return f"mov %rbx, %rdi\ncall {target}\nadd %rax, %rbx"


def switch(targets: list[str], index: str) -> str:
    entries = "\n".join(f".long {target} - 1b" for target in targets)
    jump = "lea 1f(%rip), %rcx\nmovslq (%rcx,%rax,4), %rax\nadd %rcx, %rax\njmp *%rax"
    return f"{index}\n{jump}\n.section .rodata\n.p2align 2\n1:\n{entries}\n.text"


def inlined_calls(count: int) -> Lines:
    return work([call("leaf")] * count)


def calls(count: int) -> Lines:
    return work([call("framed")] * count)


def indirect_calls(count: int) -> Lines:
    return work([f"lea leaf(%rip), %rax\n{call('*%rax')}"] * count)


def callees(count: int) -> Lines:
    for index in range(count):
        yield from function(f"callee{index}", [f"lea {index}(%rdi), %rax\nnop\nret"])
    yield from work(call(f"callee{index}") for index in range(count))


def switches(count: int) -> Lines:
    index = "mov %ebx, %eax\nand $1, %eax"
    jumps = (switch([f".La{n}", f".Lb{n}"], index) for n in range(count))
    return work(f"{jump}\n.La{n}: rol $7, %rbx\n.Lb{n}: inc %rbx" for n, jump in enumerate(jumps))


def cases(count: int) -> Lines:
    """One switch in a loop that takes each case once."""
    index = f"xor %edx, %edx\n.Lnext: mov %edx, %eax\ninc %edx\ncmp ${count - 1}, %eax\nja .Lend"
    bodies = (f".Lc{n}: add ${n}, %rbx\njmp .Lnext" for n in range(count))
    return work([switch([f".Lc{n}" for n in range(count)], index), *bodies])


def labels(count: int) -> Lines:
    """Threaded code, with a jump at the end of each step."""
    jump = "lea .Llabels(%rip), %rcx\ninc %edx\njmp *-8(%rcx,%rdx,8)"
    table = [f".quad .Ll{n}" for n in range(count)]
    steps = (f".Ll{n}: add ${n}, %rbx\n{jump}" for n in range(count))
    data = ['.section .data.rel.ro,"aw"\n.p2align 3\n.Llabels:', *table, ".quad .Lend\n.text"]
    return work(["xor %edx, %edx", jump, *steps, *data])


def landing_pads(count: int) -> Lines:
    unwinding = ".cfi_personality 0x9b, .Lroutine\n.cfi_lsda 0x1b, .Ltable"
    sites = (f".Ls{n}: {call('framed')}\n.Le{n}:" for n in range(count))
    pads = (f".Lp{n}: inc %rbx\njmp .Le{n}" for n in range(count))
    yield from work([*sites, "jmp .Lend", *pads], unwinding)
    yield '.data\n.p2align 3\n.Lroutine: .quad __gcc_personality_v0\n.section .gcc_except_table,"a"'
    yield ".Ltable: .byte 0xff, 0xff, 1\n.uleb128 2f - 1f\n1:"
    yield from (f".uleb128 .Ls{n} - work, .Le{n} - .Ls{n}, .Lp{n} - work, 0" for n in range(count))
    yield "2:"


def fragments(count: int) -> Lines:
    yield from work(f"rol $5, %rbx\ntest $3, %bl\njz work.cold.{n}\n.Lback{n}:" for n in range(count))
    for n in range(count):
        yield from function(f"work.cold.{n}", [f"add ${n}, %rbx\njmp .Lback{n}"], IN_WORK)


def cold_ways(count: int) -> Lines:
    """Blocks that never run, each of which leads back to a call."""
    hot = (f"cmp %rsp, %rsp\njne .Lc{n}\n.Lh{n}: {call('framed')}" for n in range(count))
    return work([*hot, "jmp .Lend", *(f".Lc{n}: inc %rbx\njmp .Lh{n}" for n in range(count))])


def aliases(count: int) -> Lines:
    yield from work([call("leaf")])
    yield from (f".type alias{n}, @function\n.set alias{n}, leaf" for n in range(count))


def formed_labels(count: int) -> Lines:
    """Labels that instructions form, all but the last behind a call."""
    steps = (
        f"lea .Lf{n}(%rip), %rax\nmov %rax, -8(%rsp)\n{call('framed').replace('add', f'.Lf{n}: add')}"
        for n in range(count)
    )
    return work([*steps, "lea .Lend(%rip), %rax\njmp *%rax"])


def label_tables(count: int) -> Lines:
    """Tables of differences from one label."""

    def step(n: int) -> str:
        jump = "lea .Lbase(%rip), %rdx\nlea 1f(%rip), %rcx\nmovslq (%rcx,%rax,4), %rax\nadd %rdx, %rax\njmp *%rax"
        table = f".section .rodata\n.p2align 2\n1: .long .La{n} - .Lbase, .Lb{n} - .Lbase\n.text"
        cases = f".La{n}: rol $7, %rbx\njmp 2f\n.Lb{n}: inc %rbx\n2:"
        return f"mov %ebx, %eax\nand $1, %eax\n{jump}\n{table}\n{cases}"

    return work([".Lbase:", *map(step, range(count))])


def cold_cases(count: int) -> Lines:
    """One switch with each case inside a fragment of its own."""
    index = f"xor %edx, %edx\n.Lnext: mov %edx, %eax\ninc %edx\ncmp ${count - 1}, %eax\nja .Lend"
    yield from work([switch([f".Lc{n}" for n in range(count)], index)])
    for n in range(count):
        yield from function(f"work.cold.{n}", [f"ud2\n.Lc{n}: add ${n}, %rbx\njmp .Lnext"], IN_WORK)


def namesakes(count: int) -> Lines:
    """Local functions of one name in files of their own, each with a fragment."""
    for n in range(count):
        yield f'.file "file{n}.c"'
        yield from function(f"twin{CUT}{n}", [f"mov %rdi, %rax\ntest $3, %al\njz twin.cold{CUT}{n}\n.Lback{n}: ret"])
        yield from function(f"twin.cold{CUT}{n}", [f"inc %rax\njmp .Lback{n}"])
    yield from work(call(f"twin{CUT}{n}") for n in range(count))


def tail_calls(count: int) -> Lines:
    for n in range(count):
        yield from function(f"link{n}", [f"add ${n}, %rdi\njmp {f'link{n + 1}' if n + 1 < count else 'leaf'}"])
    yield from work([call("link0")])


def own_addresses(count: int) -> Lines:
    """Functions that compare their own addresses, and could map memory."""
    for n in range(count):
        yield from function(f"own{n}", [f"lea own{n}(%rip), %rax\ncmp %rax, %rdi\nje mmap@PLT\nmov %rdi, %rax\nret"])
    yield from work(call(f"own{n}") for n in range(count))


def sections(count: int) -> Lines:
    for n in range(count):
        yield from (
            line.replace(".text", f'.section .own{n},"ax"')
            for line in function(f"apart{n}", [f"lea {n}(%rdi), %rax\nnop\nret"])
        )
    yield from work(call(f"apart{n}") for n in range(count))


SHAPES: dict[str, Callable[[int], Lines]] = {
    shape.__name__.replace("_", "-"): shape
    for shape in [
        inlined_calls,
        calls,
        indirect_calls,
        callees,
        switches,
        cases,
        labels,
        landing_pads,
        fragments,
        cold_ways,
        aliases,
        formed_labels,
        label_tables,
        cold_cases,
        namesakes,
        tail_calls,
        own_addresses,
        sections,
    ]
}
