//! The job of finding addresses of an optimized binary in its original.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use super::binary::Binary;
use crate::address::{New, NewAddr};
use crate::elf::Elf;
use crate::map::{self, AddressMap, SpanKind};

/// Takes addresses back to the original, so that its symbols and debug files can explain a crash or a recording.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Locate {
    /// What relayout wrote, stripped or not.
    pub binary: PathBuf,
    /// As in that file, without the bias at which it was loaded.
    pub addresses: Vec<u64>,
}

/// What [`Locate`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Locations {
    /// In hexadecimal, if the original has one.
    pub original_build_id: Option<String>,
    /// In the order asked.
    pub addresses: Vec<OriginalAddress>,
}

/// Where one address is in the original.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct OriginalAddress {
    /// In the optimized binary.
    pub address: u64,
    /// `None` for what stands for nothing in the original.
    pub original: Option<u64>,
    /// In a callee that relayout has inlined, the call in the original.
    pub inlined_at: Option<u64>,
}

impl Locate {
    /// A job for these addresses.
    pub fn new(binary: impl Into<PathBuf>, addresses: Vec<u64>) -> Self {
        Self { binary: binary.into(), addresses }
    }

    /// Needs only the optimized binary.
    pub fn run(&self) -> Result<Locations> {
        let binary = Binary::open(&self.binary)?;
        let elf = binary.blame(Elf::<New>::parse(&binary.file))?;
        let map = binary.blame(AddressMap::read(&elf).and_then(|map| map.context("relayout has not optimized it")))?;
        // What we add lies in segments of its own, above all old ones.
        let ours = elf.new_code().into_iter().chain(elf.section(map::SECTION)).map(|section| section.address).min();
        let old_image = elf.loads().iter().map(|load| load.addresses());
        let old_image: Vec<_> = old_image.filter(|load| ours.is_some_and(|ours| load.end <= ours)).collect();
        let locate = |&address: &u64| {
            let new = NewAddr::new(address);
            let (original, inlined_at) = match map.spans.at(new).map(|span| (span.kind, span.origin_of(new))) {
                // A call that is made on the way out of an inlined callee stands for the call of that callee.
                Some((kind, origin)) if kind == SpanKind::Added || origin.is_selected() => {
                    (Some(origin.outer().get()), None)
                }
                Some((_, origin)) => (Some(origin.at.get()), origin.call.map(|call| call.get())),
                None => (old_image.iter().any(|load| load.contains(&new)).then_some(address), None),
            };
            OriginalAddress { address, original, inlined_at }
        };
        let id: String = map.original_build_id.iter().map(|byte| format!("{byte:02x}")).collect();
        let addresses = self.addresses.iter().map(locate).collect();
        Ok(Locations { original_build_id: (!id.is_empty()).then_some(id), addresses })
    }
}
