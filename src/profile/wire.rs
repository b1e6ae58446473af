//! How our own formats store values: numbers as LEB128, lists after their length, and structs field by field.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, ensure};
use gimli::Reader;
use oxc_index::Idx;

use super::sum::{ByRecord, Listed, RecordId};
use crate::address::{Bytes, OldAddr, push_uleb};
use crate::program::{BlockId, FunctionId};

pub trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut Bytes) -> Result<Self>;
}

/// Implements [`Wire`] for structs, whose fields are stored in the order given.
macro_rules! stored_by_field {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl $crate::profile::wire::Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::profile::wire::Wire::put(&self.$field, out);)*
            }

            fn get(input: &mut $crate::address::Bytes) -> anyhow::Result<Self> {
                Ok($type { $($field: $crate::profile::wire::Wire::get(input)?),* })
            }
        }
    )*};
}

/// Implements [`Wire`] for a type that is stored as a number, given the way there and, as an `Option`, the way back.
macro_rules! stored_as_number {
    ($($type:ty: |$value:ident| $put:expr, |$number:ident| $get:expr;)*) => {$(
        impl $crate::profile::wire::Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let $value = *self;
                $crate::address::push_uleb(out, $put);
            }

            #[inline]
            fn get(input: &mut $crate::address::Bytes) -> anyhow::Result<Self> {
                let $number = gimli::Reader::read_uleb128(input)?;
                anyhow::Context::context($get, "a number is out of range")
            }
        }
    )*};
}
pub(crate) use {stored_as_number, stored_by_field};

/// What is stored for a function that the profile does not list.
const UNLISTED: u64 = u32::MAX as u64;

pub fn id<I: Idx>(number: u64) -> Option<I> {
    (number < UNLISTED).then(|| I::from_usize(number as usize))
}

stored_as_number! {
    u8: |value| value.into(), |number| number.try_into().ok();
    u16: |value| value.into(), |number| number.try_into().ok();
    u32: |value| value.into(), |number| number.try_into().ok();
    u64: |value| value, |number| Some(number);
    bool: |flag| flag.into(), |number| Some(number != 0);
    OldAddr: |address| address.get(), |number| Some(OldAddr::new(number));
    BlockId: |block| block.index() as u64, |number| id(number);
    FunctionId: |function| function.index() as u64, |number| id(number);
    RecordId: |record| record.index() as u64, |number| id(number);
    Option<RecordId>: |record| record.map_or(UNLISTED, |id| id.index() as u64), |number| Some(id(number));
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        Ok(str::from_utf8(get_bytes(input)?.slice())?.to_owned())
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        Ok((A::get(input)?, B::get(input)?))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out, T::put);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        get_list(input, T::get)
    }
}

impl<T: Wire + Ord> Wire for BTreeSet<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out, T::put);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        Vec::get(input).map(Self::from_iter)
    }
}

impl<K: Wire + Ord, V: Wire> Wire for BTreeMap<K, V> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out, |(key, value), out| {
            key.put(out);
            value.put(out);
        });
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        Vec::get(input).map(Self::from_iter)
    }
}

impl<R: Wire + Listed> Wire for ByRecord<R> {
    fn put(&self, out: &mut Vec<u8>) {
        self.raw.put(out);
    }

    fn get(input: &mut Bytes) -> Result<Self> {
        checked_records(Vec::get(input)?)
    }
}

pub fn checked_records<R: Listed>(mut records: Vec<R>) -> Result<ByRecord<R>> {
    let count = records.len();
    ensure!(records.iter_mut().flat_map(R::references).all(|id| *id < count), "the profile is malformed");
    Ok(records.into())
}

pub fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    push_uleb(out, bytes.len() as u64);
    out.extend(bytes);
}

pub fn get_bytes<'a>(input: &mut Bytes<'a>) -> Result<Bytes<'a>> {
    let length = input.read_uleb128()?;
    Ok(input.split(length as usize)?)
}

pub fn put_list<T>(
    items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
    out: &mut Vec<u8>,
    mut put: impl FnMut(T, &mut Vec<u8>),
) {
    let items = items.into_iter();
    push_uleb(out, items.len() as u64);
    items.for_each(|item| put(item, out));
}

pub fn get_list<'a, T>(input: &mut Bytes<'a>, mut get: impl FnMut(&mut Bytes<'a>) -> Result<T>) -> Result<Vec<T>> {
    let length = input.read_uleb128()? as usize;
    // The length is only a claim until the items have been read.
    let mut list = Vec::with_capacity(length.min(input.len()).min(1 << 16));
    for _ in 0..length {
        list.push(get(input)?);
    }
    Ok(list)
}

/// Rewords an error of [`Bytes`], which speaks of DWARF.
pub fn in_plain_words(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(gimli::Error::UnexpectedEof(_)) => anyhow!("the data is cut short"),
        Some(gimli::Error::BadUnsignedLeb128 | gimli::Error::BadSignedLeb128) => anyhow!("a number is too long"),
        _ => error,
    }
}
