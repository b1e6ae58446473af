//! Reading and writing little-endian binary data whose lengths cannot be trusted.

use std::ops::{Deref, DerefMut};

use gimli::leb128::write::Leb128;
use gimli::{EndianSlice, LittleEndian, Reader};

use super::position::{Addr, Space};

/// What is left to read. The methods are those of [`gimli::Reader`].
pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub fn bytes(data: &[u8]) -> Bytes<'_> {
    EndianSlice::new(data, LittleEndian)
}

/// [`Bytes`] that know where they lie.
#[derive(Clone, Copy)]
pub struct Cursor<'a, S: Space> {
    rest: Bytes<'a>,
    end: Addr<S>,
}

impl<'a, S: Space> Cursor<'a, S> {
    pub fn new(data: &'a [u8], start: Addr<S>) -> Self {
        Self { rest: bytes(data), end: start + data.len() as u64 }
    }

    pub fn position(&self) -> Addr<S> {
        self.end - self.rest.len() as u64
    }

    /// Splits off the next `len` bytes.
    pub fn take(&mut self, len: u64) -> gimli::Result<Self> {
        let start = self.position();
        Ok(Self::new(self.rest.split(len as usize)?.slice(), start))
    }
}

impl<'a, S: Space> Deref for Cursor<'a, S> {
    type Target = Bytes<'a>;

    fn deref(&self) -> &Bytes<'a> {
        &self.rest
    }
}

impl<S: Space> DerefMut for Cursor<'_, S> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.rest
    }
}

pub fn push_uleb(out: &mut Vec<u8>, value: u64) {
    if value < 0x80 { out.push(value as u8) } else { out.extend_from_slice(Leb128::unsigned(value).bytes()) }
}

pub fn push_sleb(out: &mut Vec<u8>, value: i64) {
    if (-0x40..0x40).contains(&value) {
        out.push(value as u8 & 0x7f)
    } else {
        out.extend_from_slice(Leb128::signed(value).bytes())
    }
}
