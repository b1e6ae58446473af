//! The translation against the states that `qemu-aarch64` logs before each instruction.

use std::fs;
use std::process::Command;

use super::operands::flag_bits;
use crate::address::RunningAddr;
use crate::arch::aarch64::AArch64;
use crate::arch::interpret::comparison::{self, MemoryView, RealThread, TrueState, Witness};
use crate::arch::interpret::{Interpret, PAGE_SIZE, PageBytes, PageSource};

struct Logged {
    /// The last is the current one.
    states: Vec<TrueState>,
    /// As the program printed it at the start: the address and the bytes of each stretch.
    memory: Vec<(RunningAddr, Vec<u8>)>,
}

fn parse_state(text: &str) -> TrueState {
    let mut state = TrueState::default();
    let number = |digits: &str| u64::from_str_radix(digits, 16).unwrap();
    let mut fields = text.split_whitespace();
    state.counter = RunningAddr::new(number(fields.next().unwrap()));
    for (name, value) in fields.filter_map(|field| field.split_once('=')) {
        match name.as_bytes() {
            [b'X', ..] | b"SP" => state.registers.push(number(value)),
            b"PSTATE" => state.flags = flag_bits((number(value) >> 28) as u32),
            [b'Q', ..] => state.vectors.push(value.rsplit(':').flat_map(|half| number(half).to_le_bytes()).collect()),
            _ => {}
        }
    }
    state
}

impl PageSource for Logged {
    fn fill(&mut self, start: RunningAddr, page: &mut PageBytes) -> Option<()> {
        let (first, bytes) =
            self.memory.iter().find(|(first, bytes)| first.span(bytes.len() as u64).contains(&start))?;
        page.copy_from_slice(&bytes[(start - *first) as usize..][..PAGE_SIZE]);
        Some(())
    }
}

impl RealThread for Logged {
    fn state(&mut self) -> TrueState {
        self.states.last().unwrap().clone()
    }

    fn step(&mut self) {
        self.states.pop();
    }

    /// The log has no memory. The program loads what it has stored.
    fn check_memory(&mut self, _: &MemoryView) {}
}

#[test]
fn every_known_value_is_the_emulators() {
    let folder = tempfile::tempdir().unwrap();
    let (program, log) =
        (comparison::build("aarch64-linux-gnu-gcc", "forms.arm.S", folder.path()), folder.path().join("log"));
    let mut emulator = Command::new("qemu-aarch64");
    emulator.args(["-cpu", "neoverse-n1", "-singlestep", "-d", "cpu,fpu,nochain", "-D"]).arg(&log).arg(program);
    let output = emulator.stdin(comparison::operands()).output().expect("scripts/test installs the emulator");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let word = |index: usize| u64::from_le_bytes(output.stdout.as_chunks().0[index]);
    let [start, descriptor, thread_pointer] = [0, 1, 2].map(|index| RunningAddr::new(word(index)));
    let mut rest = &output.stdout[8 * (3 + 2 * 3)..];
    let stretch = |index: usize| {
        (RunningAddr::new(word(3 + 2 * index)), rest.split_off(..word(4 + 2 * index) as usize).unwrap().to_vec())
    };
    let memory = (0..3).map(stretch).collect();
    let log = fs::read_to_string(log).unwrap();
    let log = &log[log.find(&format!("PC={:016x}", start.get())).unwrap()..];
    let mut states: Vec<_> = log.split("PC=").skip(1).map(parse_state).collect();
    states.reverse();
    let mut logged = Logged { states, memory };

    let mut view = MemoryView::default();
    assert_eq!(AArch64.thread_pointer(descriptor, &mut |at| view.word(at, &mut logged)), Some(thread_pointer));
    let Witness { steps, never_known } = comparison::follow(&AArch64, &mut logged, thread_pointer);
    assert!(
        steps > 20_000 && logged.states.len() == 1,
        "it stopped after {steps} steps, at {}",
        logged.state().counter
    );
    let words: Vec<_> = never_known.iter().map(|bytes| u32::from_le_bytes(*bytes.first_chunk().unwrap())).collect();
    // Those at the end of the list of forms, and reads of system registers.
    let unknown: Vec<_> = words.iter().filter(|&&word| word >> 20 != 0xd53).collect();
    assert_eq!(unknown.len(), 5, "{unknown:x?}");
}

#[test]
fn any_word_translates_and_runs_without_a_panic() {
    comparison::try_noise(&AArch64, 30_000);
}
