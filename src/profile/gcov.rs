//! GCC's AutoFDO files: a table of names, then each function's counts by source line, nested as it was inlined.

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;

use super::{Extension, Profile, SourceBody, SourceFunction, SourceLine, Sum, add, text};
use crate::address::{Bytes, bytes};

const MAGIC: &[u8] = b"adcg";
const SUMMARY: u32 = 0xa800_0000;
const NAMES: u32 = 0xaa00_0000;
const FUNCTIONS: u32 = 0xac00_0000;
/// What create_gcov writes unless told otherwise; laid out as version 1.
const DEFAULT_VERSION: u32 = 0x3430_372a;

/// What the length before a string counts.
#[derive(Clone, Copy)]
enum LengthUnit {
    Bytes = 1,
    Words = 4,
}

/// The magic could start a function's name in a text profile, but the header's zeros could not.
pub fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) && bytes.iter().take(16).any(|&byte| byte == 0)
}

pub fn parse<X: Extension>(data: &[u8]) -> Result<Profile<X>> {
    let mut input = bytes(&data[MAGIC.len()..]);
    let (version, _stamp) = (input.read_u32()?, input.read_u32()?);
    let read = |is_version_3, unit| GcovReader { input, is_version_3, unit, names: Vec::new() }.functions();
    let source = match version {
        1 | DEFAULT_VERSION => read(false, LengthUnit::Words),
        // Asked for a later version, autofdo 0.19 changes the number and nothing else.
        2 | 3 => {
            read(version == 3, LengthUnit::Bytes).or_else(|error| read(false, LengthUnit::Words).map_err(|_| error))
        }
        _ => bail!("gcov version {version:#x} is not one of AutoFDO's; coverage data (.gcda) cannot be used"),
    }?;
    Ok(Profile { source, ..Profile::default() })
}

struct GcovReader<'a> {
    input: Bytes<'a>,
    is_version_3: bool,
    unit: LengthUnit,
    /// Each name with its source file.
    names: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> GcovReader<'a> {
    fn functions(mut self) -> Result<Vec<SourceFunction>> {
        if self.is_version_3 {
            self.skip_summary()?;
        }
        self.read_names()?;
        self.section(FUNCTIONS)?;
        (0..self.input.read_u32()?).map(|_| self.function()).collect()
    }

    fn tag(&mut self, expected: u32) -> Result<()> {
        let tag = self.input.read_u32()?;
        ensure!(tag == expected, "expected the gcov section {expected:#x}, found {tag:#x}");
        Ok(())
    }

    /// Writers get the lengths of sections wrong, so they are not used.
    fn section(&mut self, tag: u32) -> Result<()> {
        self.tag(tag)?;
        Ok(self.input.skip(4)?)
    }

    fn skip_summary(&mut self) -> Result<()> {
        self.tag(SUMMARY)?;
        self.input.skip(5 * 8)?;
        let cutoffs = self.input.read_u64()?;
        Ok(self.input.skip(cutoffs.saturating_mul(4 + 8 + 8) as usize)?)
    }

    fn read_names(&mut self) -> Result<()> {
        self.section(NAMES)?;
        let file_count = if self.is_version_3 { self.input.read_u32()? } else { 0 };
        let files: Vec<&[u8]> = (0..file_count).map(|_| self.string()).collect::<Result<_>>()?;
        for _ in 0..self.input.read_u32()? {
            let name = self.string()?;
            let file = if self.is_version_3 { files.get(self.input.read_u32()? as usize).copied() } else { None };
            self.names.push((name, file.unwrap_or_default()));
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.input.read_u32()? as usize * self.unit as usize;
        Ok(text::until_nul(self.input.split(length)?.slice()))
    }

    fn name(&self, index: u64) -> Result<(String, &'a [u8])> {
        let &(name, file) = self.names.get(index as usize).with_context(|| format!("there is no name {index}"))?;
        Ok((text::string(name), file))
    }

    fn function(&mut self) -> Result<SourceFunction> {
        let entries = self.input.read_u64()?;
        if self.is_version_3 {
            let _timestamp = self.input.read_u64()?;
        }
        let name = self.input.read_u32()?;
        let (name, file) = self.name(name.into())?;
        Ok(SourceFunction { name, file: text::string(file), entries, body: self.body(0)? })
    }

    fn place(&mut self) -> Result<SourceLine> {
        let discriminator = self.input.read_u16()?.into();
        Ok(SourceLine { line: self.input.read_u16()?, discriminator })
    }

    fn body(&mut self, depth: usize) -> Result<SourceBody> {
        ensure!(depth < SourceBody::MAX_DEPTH, "calls are inlined more than {} deep", SourceBody::MAX_DEPTH);
        let mut body = SourceBody::default();
        let (positions, call_sites) = (self.input.read_u32()?, self.input.read_u32()?);
        for _ in 0..positions {
            let (place, targets, count) = (self.place()?, self.input.read_u32()?, self.input.read_u64()?);
            add(body.counts.entry(place).or_default(), count);
            add(&mut body.total, count);
            for _ in 0..targets {
                let _histogram = self.input.read_u32()?;
                let (callee, count) = (self.input.read_u64()?, self.input.read_u64()?);
                add(body.targets.entry((place, self.name(callee)?.0)).or_default(), count);
            }
        }
        for _ in 0..call_sites {
            let (place, callee) = (self.place()?, self.input.read_u32()?);
            let mut inlined = self.body(depth + 1)?;
            add(&mut body.total, inlined.total);
            body.inlined.entry((place, self.name(callee.into())?.0)).or_default().absorb(&mut inlined);
        }
        Ok(body)
    }
}
