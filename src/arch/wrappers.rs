//! What the routines have in common that turn new addresses into old ones for the C library to name.
//!
//! Their table is a list of pairs of signed 32-bit distances from its own start: a limit and an old address. An
//! address belongs to the first pair whose limit is not below it. The limit itself becomes the old address, and
//! anything lower the byte before that. An old address of 0 leaves all as it is, and the last limit is 0.

/// A longer list is passed on as it is, since its copy would not fit on a signal's stack.
pub const MOST_ADDRESSES: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wrapper {
    /// Whether the arguments are a list and its length. Otherwise the first is the address.
    pub takes_list: bool,
    pub table: u64,
    /// Where the loader puts the address of the function that is wrapped.
    pub slot: u64,
}
