//! Runs the interpreter beside a real thread, and compares the two after each instruction.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use super::memory::MemoryView;
use super::micro::{ALL_FLAGS, FlagBits, PARITY, Reg, VectorReg};
use super::vectors::VectorValue;
use super::{Heading, Interpret, MicroCode, Onward, PAGE_SIZE, PageBytes, PageSource, Processor};
use crate::address::{NewAddr, RunningAddr};

/// The program has fixed addresses. It is translated as if it had been moved, as most are.
const BIAS: u64 = 0x3000;

#[derive(Clone, Default)]
pub struct TrueState {
    pub counter: RunningAddr,
    pub registers: Vec<u64>,
    pub flags: FlagBits,
    pub vectors: Vec<Vec<u8>>,
}

pub trait RealThread: PageSource {
    fn state(&mut self) -> TrueState;
    fn step(&mut self);
    fn check_memory(&mut self, view: &MemoryView);
}

pub struct Witness {
    pub steps: usize,
    /// The instructions that, from a known state, always left a register unknown.
    pub never_known: Vec<Vec<u8>>,
}

/// The program in `testbins/interpreted`, with one list of instruction forms.
pub fn build(compiler: &str, forms: &str, folder: &Path) -> PathBuf {
    let (sources, program) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("testbins/interpreted"), folder.join("program"));
    let mut command = Command::new(compiler);
    command.args(["-O2", "-static", "-fno-builtin", "-fstack-protector-all", "main.c", forms, "-o"]).arg(&program);
    assert!(command.current_dir(sources).status().expect("scripts/test installs the compiler").success());
    program
}

/// The program's input: numbers at the edges of each width, floats, repeats and any others.
pub fn operands() -> File {
    const WORDS: usize = 12_000;
    let (mut random, mut word, mut file) = (fastrand::Rng::with_seed(3), 0, tempfile::tempfile().unwrap());
    let next = |_| {
        let [a, b] = [(); 2].map(|()| [0.5, -1.5, 3.0, 1e9, 0.0, -0.0, -7e18, 1e300f64][random.usize(..8)]);
        let (sign, singles) =
            (1 << ((8 << random.u8(..4)) - 1), u64::from((a as f32).to_bits()) << 32 | u64::from((b as f32).to_bits()));
        word =
            [random.u64(..), random.u64(..), 0, u64::MAX, sign, sign - 1, random.u64(..64), word, a.to_bits(), singles]
                [random.usize(..10)];
        word.to_le_bytes()
    };
    file.write_all(&(0..WORDS).flat_map(next).collect::<Vec<u8>>()).and_then(|()| file.rewind()).unwrap();
    file
}

pub fn adopt(processor: &mut Processor, state: &TrueState) {
    (0..).zip(&state.registers).for_each(|(number, &value)| processor.set(Reg(number), Some(value)));
    processor.set_flags(state.flags);
    processor.set_bias(BIAS);
    for (own, bytes) in processor.vectors.iter_mut().zip(&state.vectors) {
        own.bytes[..bytes.len()].copy_from_slice(bytes);
        own.unknown = 0;
    }
}

/// Some of the state becomes unknown, and wrong, so that using it anyway would show.
fn cast_doubt(processor: &mut Processor, random: &mut fastrand::Rng) {
    for _ in 0..4 {
        let register = Reg(random.u8(..4));
        processor.set(register, None);
        let (vector, offset) = (&mut processor.vectors[random.usize(..8)], random.u8(..16));
        vector.put(offset, 1, (random.u64(..), 1));
    }
    processor.unknown_flags = random.u8(..=ALL_FLAGS);
    processor.flags ^= processor.unknown_flags;
}

/// Returns whether all registers are known.
fn check(processor: &Processor, state: &TrueState, context: &dyn Fn() -> String) -> bool {
    let mut is_known = true;
    for (number, &value) in (0..).zip(&state.registers) {
        let own = processor.get(Reg(number));
        assert!(own.is_none_or(|own| own == value), "register {number} is {value:#x}, not {own:x?}, {}", context());
        is_known &= own.is_some();
    }
    let wrong_flags = (processor.flags ^ state.flags) & !processor.unknown_flags;
    assert!(wrong_flags == 0, "the flags are {:#b}, not {:#b}, {}", state.flags, processor.flags, context());
    for (number, (own, bytes)) in processor.vectors.iter().zip(&state.vectors).enumerate() {
        let is_right = |(at, &byte): (usize, &u8)| own.bytes[at] == byte || own.unknown >> at & 1 == 1;
        let is_same = own.bytes.starts_with(bytes) || bytes.iter().enumerate().all(is_right);
        assert!(is_same, "vector {number} is {bytes:x?}, not {:x?}, {}", own.bytes, context());
        is_known &= own.unknown == 0;
    }
    is_known
}

/// One instruction, translated.
pub struct Fetched {
    bytes: Vec<u8>,
    code: MicroCode,
    onward: Onward,
    end: RunningAddr,
}

impl Fetched {
    pub fn new(isa: &dyn Interpret, at: RunningAddr, source: &mut dyn PageSource) -> Self {
        let (mut view, mut code) = (MemoryView::default(), MicroCode::default());
        let mut bytes = [0, 8].map(|offset| view.word(at + offset, source).unwrap().to_le_bytes()).concat();
        let (length, onward) = isa.translate(&bytes, NewAddr::new(at.get() - BIAS), &mut code);
        bytes.truncate(length.into());
        Self { bytes, code, onward, end: at + u64::from(length) }
    }

    /// Returns the next instruction, if that is known.
    pub fn run(&self, processor: &mut Processor, source: &mut dyn PageSource) -> Option<RunningAddr> {
        processor.run(&self.code, &mut self.code.since(0), source)?;
        Some(match processor.heading(self.onward)? {
            Heading::Next => self.end,
            Heading::Direct(target) => RunningAddr::new(target.get() + BIAS),
            Heading::Indirect(target) => target,
        })
    }
}

/// Up to the first instruction that stops a trace. One processor is told all registers before each instruction.
/// Another starts from it now and then with some unknown, and goes on alone for as long as it can.
pub fn follow(isa: &dyn Interpret, real: &mut impl RealThread, thread_pointer: RunningAddr) -> Witness {
    let (mut sure, mut doubting, mut random) = (Processor::default(), None, fastrand::Rng::with_seed(1));
    sure.set_thread_pointer(Some(thread_pointer));
    // Each with whether its results were ever known.
    let mut seen: BTreeMap<RunningAddr, (Fetched, bool)> = BTreeMap::new();
    let (mut state, mut steps) = (real.state(), 0);
    loop {
        let (fetched, was_known) =
            seen.entry(state.counter).or_insert_with(|| (Fetched::new(isa, state.counter, real), false));
        if fetched.onward == Onward::Stop {
            *was_known = true;
            real.check_memory(&sure.memory);
            let never_known = seen.into_values().filter(|(_, was_known)| !was_known).map(|(fetched, _)| fetched.bytes);
            return Witness { steps, never_known: never_known.collect() };
        }
        let before = state;
        let context = || format!("after {:02x?} at {}, from {:x?}", fetched.bytes, before.counter, before.registers);
        adopt(&mut sure, &before);
        if doubting.is_none() || random.u8(..8) == 0 {
            cast_doubt(doubting.insert(sure.clone()), &mut random);
        }
        let doubted = doubting.take().and_then(|mut processor| Some((fetched.run(&mut processor, real)?, processor)));
        let next = fetched.run(&mut sure, real);
        real.step();
        state = real.state();
        assert_eq!(next, Some(state.counter), "{}", context());
        *was_known |= check(&sure, &state, &context);
        if let Some((next, processor)) = doubted {
            assert_eq!(next, state.counter, "in doubt, {}", context());
            check(&processor, &state, &|| format!("in doubt, {}", context()));
            doubting = Some(processor);
        }
        steps += 1;
        if steps % 256 == 0 {
            real.check_memory(&sure.memory);
        }
    }
}

/// For a thread whose memory can be read at any time.
pub fn compare_memory(view: &MemoryView, source: &mut dyn PageSource) {
    for start in view.page_starts() {
        let mut page = [0; PAGE_SIZE];
        source.fill(start, &mut page).unwrap();
        assert_eq!(view.difference(start, &page), None, "in the page at {start}");
    }
}

struct AnyPage;

impl PageSource for AnyPage {
    fn fill(&mut self, _: RunningAddr, _: &mut PageBytes) -> Option<()> {
        Some(())
    }
}

/// A trace that has read stale memory can jump anywhere, with any values.
pub fn try_noise(isa: &dyn Interpret, rounds: usize) {
    let (mut random, mut code, mut processor) =
        (fastrand::Rng::with_seed(2), MicroCode::default(), Processor::default());
    let mut translated = 0;
    for _ in 0..rounds {
        let mut bytes = [0; 16];
        random.fill(&mut bytes);
        // On x86-64, these start the longer encodings.
        let prefixes: [&[u8]; 8] = [
            &[],
            &[],
            &[],
            &[],
            &[0x0f],
            &[0x66, 0x0f],
            &[0xc4, 0xe1 + random.u8(..3)],
            &[0x62, 0xf1 + random.u8(..3)],
        ];
        let bytes = [prefixes[random.usize(..8)], &bytes].concat();
        code.clear();
        let (length, onward) = isa.translate(&bytes, NewAddr::new(0x1000), &mut code);
        assert!(length > 0 || onward == Onward::Stop);
        translated += usize::from(onward != Onward::Stop);
        let edges = [0, 1, 64, u64::MAX, 1 << 63, 1 << 31, random.u64(..), random.u64(..)];
        (0..32).for_each(|number| processor.set(Reg(number), Some(edges[random.usize(..8)])));
        processor.vectors[..usize::from(VectorReg::ZERO.0)].fill(VectorValue { bytes: [random.u8(..); _], unknown: 0 });
        processor.set_flags(random.u8(..) & ALL_FLAGS & !PARITY);
        processor.memory.clear();
        processor.run(&code, &mut code.since(0), &mut AnyPage);
        assert_eq!(
            [Reg::ZERO, Reg::ONE, Reg::UNKNOWN].map(|it| processor.get(it)),
            [Some(0), Some(1), None],
            "{bytes:x?}"
        );
    }
    assert!(translated > rounds / 4);
}
