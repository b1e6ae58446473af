//! What instructions do with the values in general registers, as far as it takes to follow a pointer.

/// A general register, by its number.
pub type Register = u8;

/// An address in a register, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub base: Register,
    pub offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Puts the address in the register.
    Form(Register, Place),
    /// Stores the register in the function's frame.
    Spill(Register, Place),
    Reload(Register, Place),
    /// Reads or writes so many bytes.
    Access(Place, u8),
    /// Gives each register in this set a value of another kind.
    Overwrite(u32),
    /// Tests whether the register equals something.
    TestEquality(Register),
    /// Calls or jumps to the address in the register.
    Enter(Register),
    /// A direct call, jump or branch.
    Transfer(u64),
}

/// The registers of the calling convention.
pub struct Convention {
    pub arguments: &'static [Register],
    /// Where the program counter lies in the `ucontext_t` that a signal handler gets.
    pub saved_counter: i64,
}
