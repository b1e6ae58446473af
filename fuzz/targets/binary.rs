//! Any bytes as a binary: headers, symbols, relocations, unwind and exception tables, code, and our address map.

#![no_main]

use relayout::elf::Elf;
use relayout::map::AddressMap;
use relayout::instrument::{Destination, instrument};
use relayout::matching::Matching;
use relayout::optimize::{Settings, optimize};
use relayout::program::Program;
use relayout::verify::verify;

/// Padding for a huge alignment is legal, and of no interest.
const MAX_OUTPUT: usize = 16 << 20;

fn rewrite(data: &[u8]) -> Option<()> {
    let elf = Elf::parse(data).ok()?;
    let _ = AddressMap::read(&elf);
    let program = Program::load(&elf).ok()?;
    let _ = instrument(&program, &Destination { profile: "unused".into(), guest: None }, false);
    let optimized = optimize(&program, Matching::assume_hot(&program), &Settings::default()).ok()?;
    let mut written = std::io::Cursor::new(vec![0; MAX_OUTPUT].into_boxed_slice());
    optimized.output.write(&mut written).ok()?;
    verify(&elf, &Elf::parse(&written.get_ref()[..written.position() as usize]).ok()?).ok().map(drop)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    rewrite(data);
});
