//! Small x86-64 programs, assembled on the spot. The tests of later phases use them too.

use std::process::Command;

use super::*;
use crate::arch::TableKind;
use crate::elf::Elf;

pub struct Sample {
    pub program: &'static Program<'static>,
    pub pins: Pins,
}

impl Sample {
    /// Links functions, each a name and its instructions, back to back and with this read-only data.
    pub fn new(functions: &[(&str, &str)], data: &str) -> Self {
        let function = |(name, code): &(&str, &str)| {
            format!(".type {name},@function\n{name}: .cfi_startproc\n{code}\n.cfi_endproc\n.size {name},.-{name}\n")
        };
        let source = functions.iter().map(function).collect::<String>() + ".section .rodata\n.balign 8\n" + data + "\n";
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("a.s"), source).unwrap();
        assert!(
            Command::new("cc").args(["-nostdlib", "-shared", "a.s"]).current_dir(&folder).status().unwrap().success()
        );
        let elf = Box::new(Elf::parse(std::fs::read(folder.path().join("a.out")).unwrap().leak()).unwrap());
        let program = Box::leak(Box::new(Program::load(Box::leak(elf)).unwrap()));
        Self { pins: Pins::find(program), program }
    }

    /// The graph of the function at this position.
    pub fn cfg(&self, index: usize) -> Result<Cfg, Pin> {
        self.program.cfg(FunctionId::new(index), &self.pins)
    }
}

#[test]
fn an_entry_gets_a_jump_only_where_nothing_else_uses_the_bytes() {
    let room = |code, other| {
        let sample = Sample::new(&[("f", code), ("g", other)], "");
        let cfg = sample.cfg(0).ok()?;
        let (_, room) = sample.program.rooms_for_jumps(&cfg).next()?;
        Some(room.address - cfg.entry()..room.end - cfg.entry())
    };
    let six_bytes = "inc %rax; inc %rax; ret";
    assert_eq!(room(six_bytes, "ret"), Some(0..6));
    assert_eq!(room("endbr64; mov $1,%eax; ret", "ret"), Some(4..9));
    assert_eq!(room("ret", six_bytes), None);
    assert_eq!(room("inc %rax; 1: dec %rax; jnz 1b; ret", "ret"), None);
    assert_eq!(room(six_bytes, "jmp f+3"), None);
    assert_eq!(room(six_bytes, "mov f+1(%rip),%al; ret"), None);
}

const SWITCH: &str = "lea 8f(%rip),%rdx; movslq (%rdx,%rdi,4),%rax; add %rdx,%rax; jmp *%rax; 1: ret; 2: ret; 3: ret";

#[test]
fn a_table_ends_at_its_bound_at_other_named_data_or_where_it_leaves_the_function() {
    let entries = |check: &str, data| {
        let sample = Sample::new(&[("f", &format!("{check}; {SWITCH}")), ("g", "lea 9f(%rip),%rax; ret")], data);
        let cfg = sample.cfg(0).unwrap();
        assert!(cfg.blocks.iter().any(|block| block.exit == Exit::Table(TableId::new(0))));
        cfg.tables.raw[0].entries.len()
    };
    assert_eq!(entries("", "8: .long 1b-8b, 2b-8b, 3b-8b; 9:"), 3);
    assert_eq!(entries("cmp $1,%edi; ja 3f", "8: .long 1b-8b, 2b-8b, 3b-8b; 9:"), 2);
    assert_eq!(entries("", "8: .long 1b-8b, 2b-8b; 9: .long 3b-8b"), 2);
    assert_eq!(entries("", "8: .long 1b-8b, 2b-8b, 3b-8b, g+7-8b; 9:"), 3);
}

#[test]
fn what_a_copy_could_not_do_pins_a_function() {
    let pin = |code| Sample::new(&[("f", code)], "8: .long 0").cfg(0).err();
    assert_eq!(pin("ret"), None);
    assert_eq!(pin(SWITCH), Some(Pin::ComputedJump));
    assert_eq!(pin("syscall; ret"), Some(Pin::SystemCall));
    assert_eq!(pin("call 1f; 1: pop %rax; ret"), Some(Pin::ReturnAddressAsData));
    assert_eq!(pin("jz 1f; syscall; 1: ret"), None);
    assert_eq!(pin("jz .+3; lock incl (%rax); ret"), None);
    assert_eq!(pin("jz .+3; incq (%rax); ret"), Some(Pin::OverlappingInstructions));
}

#[test]
fn differences_of_labels_are_changed_only_if_they_explain_unreached_code() {
    let code = "lea 8f(%rip),%rdx; lea 9f(%rip),%rsi; movslq (%rdx,%rdi,4),%rax; lea 1f(%rip),%rcx; add %rcx,%rax;
        jmp *%rax; 1: ret; 2: inc %eax; 3: ret; 4: ret";
    let kinds = |data| {
        let cfg = Sample::new(&[("f", code)], data).cfg(0);
        cfg.map(|cfg| cfg.tables.iter().map(|table| table.kind).collect::<Vec<_>>())
    };
    let (changed, read) = (TableKind::Relative, TableKind::Offsets(4));
    assert_eq!(kinds("8: .long 0, 2b-1b, 4b-1b; 9: .long 3b-1b"), Ok(vec![changed, read]));
    assert_eq!(kinds("8: .long 0, 2b-1b; 9: .long 3b-1b"), Err(Pin::InteriorAddress));
}

#[test]
fn an_argument_is_followed_into_the_cases_of_a_switch_behind_an_early_exit() {
    let uses = |case: &str| {
        let code = format!("test %edi,%edi; jz 1f; mov %rsi,%r13; jmp *%rax; 1: ret; {case}; ret");
        let program = Sample::new(&[("f", &code)], "").program;
        let uses = program.uses_of_argument(program.function(FunctionId::new(0)).regions[0], 1);
        (uses.is_called, uses.accesses.len())
    };
    assert_eq!(["call *%r13", "mov (%r13),%al", "call *%r12"].map(uses), [(true, 0), (false, 1), (false, 0)]);
}
