//! The kinds of number that a rewriter would otherwise confuse.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Add, AddAssign, Range, Sub};

/// What an [`Addr`] counts in.
pub trait Space: Copy + Default + Ord + Hash + fmt::Debug + Send + Sync + 'static {}

impl<T: Copy + Default + Ord + Hash + fmt::Debug + Send + Sync + 'static> Space for T {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Old;
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct New;
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InFile;
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Running;

/// An address in the input.
pub type OldAddr = Addr<Old>;
/// An address in the output: in what we add, or in the old image, which stays where it is.
pub type NewAddr = Addr<New>;
/// An offset in a file.
pub type FileOffset = Addr<InFile>;
/// An address in a recorded process.
pub type RunningAddr = Addr<Running>;

/// A position. A size can be added to one, and two of a kind have a distance.
///
/// It needs no alignment, so that the enums and options which hold one by the million stay small.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(Rust, packed)]
pub struct Addr<S>(u64, PhantomData<S>);

impl<S: Space> Addr<S> {
    pub const ZERO: Self = Self::new(0);
    pub const MAX: Self = Self::new(u64::MAX);

    pub const fn new(number: u64) -> Self {
        Self(number, PhantomData)
    }

    pub const fn get(self) -> u64 {
        self.0
    }

    pub fn to_le_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }

    /// Adds a displacement as a processor does: it wraps around.
    pub fn offset(self, by: impl Into<i64>) -> Self {
        Self::new(self.0.wrapping_add_signed(by.into()))
    }

    /// The displacement that leads from `base` here.
    pub fn distance_from(self, base: Self) -> i64 {
        self.0.wrapping_sub(base.0) as i64
    }

    pub fn saturating_add(self, size: u64) -> Self {
        Self::new(self.0.saturating_add(size))
    }

    pub fn saturating_sub(self, size: u64) -> Self {
        Self::new(self.0.saturating_sub(size))
    }

    pub fn align_up(self, align: u64) -> Self {
        Self::new(self.0.next_multiple_of(align))
    }

    pub fn align_down(self, align: u64) -> Self {
        Self::new(self.0 / align * align)
    }

    pub fn is_aligned(self, align: u64) -> bool {
        self.0.is_multiple_of(align)
    }

    /// So many bytes from here on.
    pub fn span(self, size: impl Into<u64>) -> Range<Self> {
        self..self.saturating_add(size.into())
    }

    /// The one byte here.
    pub fn byte(self) -> Range<Self> {
        self.span(1u64)
    }

    /// This position, and then one every `step` bytes.
    pub fn steps(self, step: u64) -> impl Iterator<Item = Self> + Clone + use<S> {
        (self..Self::MAX).every(step)
    }
}

impl FileOffset {
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

impl OldAddr {
    /// The same byte of the old image, in the output.
    pub const fn in_output(self) -> NewAddr {
        Addr::new(self.0)
    }
}

impl NewAddr {
    /// The same byte in the input, for an address that lies in the old image.
    pub const fn in_input(self) -> OldAddr {
        Addr::new(self.0)
    }
}

impl<S: Space> Add<u64> for Addr<S> {
    type Output = Self;

    fn add(self, size: u64) -> Self {
        Self::new(self.0 + size)
    }
}

impl<S: Space> AddAssign<u64> for Addr<S> {
    fn add_assign(&mut self, size: u64) {
        self.0 += size;
    }
}

impl<S: Space> Sub<u64> for Addr<S> {
    type Output = Self;

    fn sub(self, size: u64) -> Self {
        Self::new(self.0 - size)
    }
}

impl<S> Sub for Addr<S> {
    type Output = u64;

    fn sub(self, lower: Self) -> u64 {
        self.0 - lower.0
    }
}

impl<S> fmt::Display for Addr<S> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:#x}", { self.0 })
    }
}

impl<S> fmt::Debug for Addr<S> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

pub trait AddrRange<S> {
    fn size(&self) -> u64;

    /// The start, and a position every `step` bytes behind it.
    fn every(&self, step: u64) -> impl DoubleEndedIterator<Item = Addr<S>> + Clone + use<Self, S>;
}

impl<S: Space> AddrRange<S> for Range<Addr<S>> {
    fn size(&self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    fn every(&self, step: u64) -> impl DoubleEndedIterator<Item = Addr<S>> + Clone + use<S> {
        let start = self.start;
        (0..self.size().div_ceil(step)).map(move |index| start + index * step)
    }
}
