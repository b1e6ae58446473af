//! The bit masks against capstone, on random words.

use capstone::arch::ArchOperand;
use capstone::arch::arm64::Arm64OperandType;
use capstone::{Capstone, Insn};

use super::AArch64;
use super::text::disassembler;
use super::word::{Registers, Word};
use crate::address::OldAddr;
use crate::arch::{Analyse, Code, Decode, Decoded, Encode, Flow, Inst, Isa, Reach, Reference, Scanned, Target};

const ADDRESS: OldAddr = OldAddr::new(0x2_0000_1ff8);
const NONE: std::ops::Range<OldAddr> = OldAddr::ZERO..OldAddr::ZERO;

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn decoded(word: u32) -> Inst {
    let mut out = Decoded::default();
    AArch64.decode(&word.to_le_bytes(), ADDRESS, &NONE, &mut out);
    out.insts[0]
}

/// Calls `check` with random words that capstone knows. The rare classes get more than their share.
fn for_valid_words(seed: u64, mut check: impl FnMut(Word, &Insn, &Capstone)) {
    let (capstone, mut random) = (disassembler(), fastrand::Rng::with_seed(seed));
    for round in 0..100_000 {
        let (fixed, pattern) = [(0, 0), (0, 0), (0xfe9f_f000, 0xd61f_0000), (0xffff_f01f, 0xd503_201f)][round % 4];
        let word = random.u32(..) & !fixed | pattern;
        if let Some(found) = capstone.disasm_count(&word.to_le_bytes(), ADDRESS.get(), 1).unwrap().first() {
            check(Word(word), found, &capstone);
        }
    }
}

/// The last constant among the operands.
fn named_address(found: &Insn, capstone: &Capstone) -> Option<OldAddr> {
    let operands = capstone.insn_detail(found).unwrap().arch_detail().operands();
    operands.into_iter().rev().find_map(|ArchOperand::Arm64Operand(operand)| match operand.op_type {
        Arm64OperandType::Imm(value) => Some(OldAddr::new(value as u64)),
        _ => None,
    })
}

#[test]
fn flows_and_targets_agree_with_capstone() {
    for_valid_words(1, |word, found, capstone| {
        let (inst, mnemonic, operands) = (decoded(word.0), found.mnemonic().unwrap(), found.op_str().unwrap());
        let flow = match mnemonic {
            "b" => Flow::Jump,
            "bl" => Flow::Call,
            "b.al" | "b.nv" | "bc.al" | "bc.nv" => Flow::Unsupported,
            _ if ["cbz", "cbnz", "tbz", "tbnz", "b.", "bc."].iter().any(|start| mnemonic.starts_with(start)) => {
                if let Flow::Branch(condition) = inst.flow {
                    Flow::Branch(condition)
                } else {
                    panic!("{found}")
                }
            }
            "br" | "braa" | "brab" | "braaz" | "brabz" => Flow::IndirectJump,
            "blr" | "blraa" | "blrab" | "blraaz" | "blrabz" => Flow::IndirectCall,
            "ret" | "retaa" | "retab" => Flow::Return,
            "adr" if operands.starts_with("xzr") => Flow::Unsupported,
            "nop" => Flow::Nop,
            "udf" => Flow::Stop,
            "svc" => Flow::System,
            "hvc" | "smc" | "hlt" | "dcps1" | "dcps2" | "dcps3" | "tcancel" => Flow::Unsupported,
            "hint" if operands == "#0x27" => Flow::Unsupported,
            _ => Flow::Next,
        };
        assert_eq!(inst.flow, flow, "{found}");
        let is_literal = matches!(mnemonic, "ldr" | "ldrsw" | "prfm") && !operands.contains('[');
        assert_eq!(
            inst.reference != Reference::None,
            is_literal || (mnemonic.starts_with("adr") && !operands.contains('[')),
            "{found}"
        );
        if flow.is_direct() || inst.reference != Reference::None {
            assert_eq!(Some(inst.target), named_address(found, capstone), "{found}");
        }
    });
}

/// A veneer may take a register only if no instruction reads it unnoticed.
#[test]
fn every_register_in_the_text_is_accounted_for() {
    for_valid_words(2, |word, found, _| {
        let words = found.op_str().unwrap().split(|letter: char| !letter.is_alphanumeric());
        let numbers: Vec<u32> = words.filter_map(|name| name.strip_prefix(['x', 'w'])?.parse().ok()).collect();
        let set = |numbers: &[u32]| numbers.iter().fold(0, |set: Registers, number| set | 1 << number);
        let (effects, mnemonic) = (word.effects(), found.mnemonic().unwrap());
        let results = if mnemonic.starts_with("ld") && mnemonic.contains('p') { 2 } else { 1 };
        // The copies of 64 bytes at once name only the first of eight registers.
        if !mnemonic.contains("64b") && word.flow() != Flow::Unsupported {
            assert_eq!(set(&numbers) & !(effects.reads | effects.writes), 0, "{found}");
            assert_eq!(set(numbers.get(results..).unwrap_or_default()) & !effects.reads, 0, "{found}");
            let overwritten = effects.writes & !effects.reads & !(1 << 30);
            assert_eq!(overwritten & !set(&numbers[..numbers.len().min(results)]), 0, "{found}");
            assert!(overwritten == 0 || !mnemonic.starts_with("st"), "{found}");
        }
    });
}

#[test]
fn branches_reach_exactly_as_far_as_they_claim() {
    let capstone = disassembler();
    for (word, bits) in [(0x1400_0000, 27), (0x5400_000b, 20), (0xb500_0003, 20), (0xb7f8_0005, 15)] {
        let condition = if let Flow::Branch(condition) = decoded(word).flow { Some(condition) } else { None };
        for (distance, reaches) in
            [((1i64 << bits) - 4, true), (1 << bits, false), (-1 << bits, true), ((-1 << bits) - 4, false)]
        {
            let (mut code, target) = (Code::default(), ADDRESS.offset(distance));
            AArch64.branch(&mut code, condition, 4, Target::Old(target));
            assert_eq!(
                AArch64.fill(code.fixups[0].field, &mut code.bytes, ADDRESS.in_output(), target.in_output()),
                reaches
            );
            assert_eq!(AArch64.branch_size(condition, Some(distance)).is_some(), reaches || condition.is_none());
            let found = capstone.disasm_all(&code.bytes, ADDRESS.get()).unwrap();
            assert!(!reaches || named_address(&found[0], &capstone) == Some(target));
        }
    }
}

#[test]
fn hashes_ignore_registers_and_addresses_but_not_constants() {
    let hashes = |words: &[u32]| {
        let mut out = Decoded::default();
        AArch64.decode(&bytes(words), ADDRESS, &NONE, &mut out);
        out.hashes.iter().map(|hash| hash.strict).collect::<Vec<_>>()
    };
    // adrp; ldr from the page; add #1; ldr from the stack
    let original = hashes(&[0x9000_0001, 0xf940_0820, 0x9100_0400, 0xf940_0be2]);
    assert_eq!(original, hashes(&[0xb000_0123, 0xf941_0064, 0x9100_0485, 0xf940_1be6]));
    assert_ne!(original, hashes(&[0x9000_0001, 0xf940_0820, 0x9100_0800, 0xf940_0be2]));
}

#[test]
fn a_page_finds_its_partners_along_the_flow_only() {
    // adrp x1; cbz x0, 1f; mov x1, #0; add x2, x1, #8; ret; 1: add x2, x1, #16; ret
    let code = bytes(&[0x9000_0001, 0xb400_0080, 0xd280_0001, 0x9100_2022, 0xd65f_03c0, 0x9100_4022, 0xd65f_03c0]);
    let mut scanned = Scanned::default();
    AArch64.scan(&code, OldAddr::new(0x5000), &NONE, &mut scanned);
    let formed = scanned.insts.iter().filter(|inst| inst.reference == Reference::Address);
    assert_eq!(formed.map(|inst| inst.target.get()).collect::<Vec<_>>(), [0x5010]);
}

#[test]
fn random_bytes_never_panic() {
    let (mut random, mut scanned) = (fastrand::Rng::with_seed(3), Scanned::default());
    let common = [0x9000_0001, 0x9100_4021, 0x3860_4820, 0x1000_0061, 0x8b20_8820, 0xd61f_0000, 0xb4ff_ffc0];
    for _ in 0..2000 {
        let mut word = || if random.u8(..4) == 0 { random.u32(..) } else { common[random.usize(..common.len())] };
        let code = bytes(&std::array::from_fn::<_, 24, _>(|_| word()));
        let (code, address) = (
            &code[..random.usize(..=code.len()) & !(3 * usize::from(random.bool()))],
            OldAddr::new(0x1000) + u64::from(random.u8(..8) == 0),
        );
        AArch64.scan(code, address, &OldAddr::new(1).span(1u64 << 20), &mut scanned);
        assert!(scanned.insts.iter().all(|inst| inst.address - address <= code.len() as u64));
        for switch in &scanned.switches {
            AArch64.plan_mirror(code, address, switch, &[switch.base]);
        }
        AArch64.scan_blindly(code, address, &OldAddr::new(1).span(1u64 << 20), &mut |_| {});
        AArch64.dispatch(code, address);
        AArch64.scratch_at(code, address, address + 4, &[code]);
    }
}

#[test]
fn the_verifier_admits_whatever_is_inlined() {
    let (mut admitted, mut refused) = (0, Vec::new());
    for_valid_words(7, |word, found, _| {
        let code = word.0.to_le_bytes();
        if AArch64.shortcuts().is_frameless(&code) && word.flow() != Flow::Return {
            refused.extend((!AArch64.checker().is_frameless(&code)).then(|| found.to_string()));
            admitted += 1;
        }
    });
    assert!(refused.is_empty(), "{refused:#?}");
    assert!(admitted > 2000);
}
