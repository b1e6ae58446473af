//! What the optimizer may do, and how eagerly.

use crate::layout::Weights;

/// The defaults are the fastest safe settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Whether slots that can only be called, as those of virtual tables, may hold the address of a function's copy.
    pub moves_addresses: bool,
    /// Whether the call-free fast paths of callees may be copied into their callers.
    pub inlines: bool,
    /// Whether a large program may ask the kernel for huge pages for its code.
    pub uses_huge_pages: bool,
    /// Whether it may do so even if it does not import `madvise`, which a system-call filter may then forbid.
    pub allows_madvise: bool,
    /// The taken transfers in a billion instructions that each byte of inlined or duplicated code has to save.
    pub price_of_byte: f64,
    /// The share of an indirect call's remaining runs that a target needs to be tested for; above 1, none is.
    pub promotion_share: f64,
    /// The same for a case of a switch.
    pub case_share: f64,
    /// The most bytes that are duplicated to save a jump.
    pub tail_bytes: u64,
    /// The alignment of often-called functions.
    pub function_align: u32,
    /// The most padding that puts a hot jump target at the start of a cache line.
    pub loop_padding: u8,
    /// What the order of blocks is judged by.
    pub weights: Weights,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            moves_addresses: true,
            inlines: true,
            uses_huge_pages: true,
            allows_madvise: false,
            price_of_byte: 10.0,
            promotion_share: 0.3,
            case_share: 0.15,
            tail_bytes: 32,
            function_align: 64,
            loop_padding: 0,
            weights: Weights::default(),
        }
    }
}

impl Settings {
    /// Neighbours of these settings that are faster for some programs, the likeliest first.
    pub fn variants(&self) -> Vec<(&'static str, Self)> {
        let this = || self.clone();
        let reach = Weights { forward_reach: 256.0, backward_reach: 256.0, ..self.weights };
        vec![
            ("aligned loops", Self { loop_padding: 40, ..this() }),
            ("dense functions", Self { function_align: 16, ..this() }),
            ("more copies", Self { price_of_byte: self.price_of_byte / 5.0, tail_bytes: 80, ..this() }),
            ("fewer copies", Self { price_of_byte: self.price_of_byte * 5.0, ..this() }),
            ("short jumps", Self { weights: reach, ..this() }),
            ("no duplication", Self { tail_bytes: 0, ..this() }),
            ("cautious promotion", Self { promotion_share: 0.8, ..this() }),
            ("few tests for cases", Self { case_share: 0.6, ..this() }),
            ("no inlining", Self { inlines: false, ..this() }),
        ]
    }
}
