//! The pieces of a perf.data file.

/// Samples have an address, a process, a time, a call chain and a branch stack.
pub fn event(branch_options: u64) -> Vec<u8> {
    words(&[80 << 32, 0, 0, 0b1000_0010_0111, 0, 1 << 18, 0, 0, 0, branch_options])
}

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn record(kind: u32, flags: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &flags.to_le_bytes(), &(body.len() as u16 + 8).to_le_bytes(), body].concat()
}

/// Of a page from this offset in the file on.
pub fn map(time: u64, process: u64, [start, offset]: [u64; 2], path: &str) -> Vec<u8> {
    let fields = words(&[process, start, 0x1000, offset, 0, 0, 0, 5]);
    record(10, 0, &[&fields, path.as_bytes(), &[0; 8][path.len() % 8..], &words(&[process, time])].concat())
}

/// Each branch has its source, target and flags, and the newest is first.
pub fn sample(time: u64, process: u64, address: u64, branches: &[[u64; 3]]) -> Vec<u8> {
    let fields = [address, process, time, 2, 0xca11, 0xca11, branches.len() as u64];
    record(9, 0, &words(&[&fields, branches.as_flattened()].concat()))
}

pub fn piped(event: &[u8], records: &[u8]) -> Vec<u8> {
    [&b"PERFILE2"[..], &words(&[16]), &record(64, 0, event), records].concat()
}
