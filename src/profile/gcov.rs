//! GCC's AutoFDO files: a table of names, then each function's counts by source line, nested as it was inlined.

use anyhow::{Context, Result, bail, ensure};

use super::cursor::Cursor;
use super::{Place, Profile, SourceBody, SourceFunction, add, text};

const MAGIC: &[u8] = b"adcg";
const SUMMARY: u32 = 0xa800_0000;
const NAMES: u32 = 0xaa00_0000;
const FUNCTIONS: u32 = 0xac00_0000;
/// What create_gcov writes unless told otherwise; laid out as version 1.
const DEFAULT_VERSION: u32 = 0x3430_372a;

/// What the length before a string counts.
#[derive(Clone, Copy)]
enum Unit {
    Bytes = 1,
    Words = 4,
}

/// The magic could start a function's name in a text profile, but the header's zeros could not.
pub(super) fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) && bytes.iter().take(16).any(|&byte| byte == 0)
}

pub(super) fn parse(bytes: &[u8]) -> Result<Profile> {
    let mut input = Cursor(&bytes[MAGIC.len()..]);
    let (version, _stamp) = (input.u32()?, input.u32()?);
    let read = |is_version_3, unit| Reader { input, is_version_3, unit, names: Vec::new() }.functions();
    let source = match version {
        1 | DEFAULT_VERSION => read(false, Unit::Words),
        // Asked for a later version, autofdo 0.19 changes the number and nothing else.
        2 | 3 => read(version == 3, Unit::Bytes).or_else(|error| read(false, Unit::Words).map_err(|_| error)),
        _ => bail!("gcov version {version:#x} is not one of AutoFDO's; coverage data (.gcda) cannot be used"),
    }?;
    Ok(Profile { source, ..Profile::default() })
}

struct Reader<'a> {
    input: Cursor<'a>,
    is_version_3: bool,
    unit: Unit,
    /// Each name with its source file.
    names: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Reader<'a> {
    fn functions(mut self) -> Result<Vec<SourceFunction>> {
        if self.is_version_3 {
            self.skip_summary()?;
        }
        self.read_names()?;
        self.section(FUNCTIONS)?;
        (0..self.input.u32()?).map(|_| self.function()).collect()
    }

    fn tag(&mut self, expected: u32) -> Result<()> {
        let tag = self.input.u32()?;
        ensure!(tag == expected, "expected the gcov section {expected:#x}, found {tag:#x}");
        Ok(())
    }

    /// Writers get the lengths of sections wrong, so they are not used.
    fn section(&mut self, tag: u32) -> Result<()> {
        self.tag(tag)?;
        self.input.u32().map(drop)
    }

    fn skip_summary(&mut self) -> Result<()> {
        self.tag(SUMMARY)?;
        self.input.bytes(5 * 8)?;
        let cutoffs = self.input.u64()?;
        self.input.bytes(cutoffs.saturating_mul(4 + 8 + 8)).map(drop)
    }

    fn read_names(&mut self) -> Result<()> {
        self.section(NAMES)?;
        let file_count = if self.is_version_3 { self.input.u32()? } else { 0 };
        let files: Vec<&[u8]> = (0..file_count).map(|_| self.string()).collect::<Result<_>>()?;
        for _ in 0..self.input.u32()? {
            let name = self.string()?;
            let file = if self.is_version_3 { files.get(self.input.u32()? as usize).copied() } else { None };
            self.names.push((name, file.unwrap_or_default()));
        }
        Ok(())
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = u64::from(self.input.u32()?) * self.unit as u64;
        Ok(Cursor(self.input.bytes(length)?).c_string())
    }

    fn name(&self, index: u64) -> Result<(String, &'a [u8])> {
        let &(name, file) = self.names.get(index as usize).with_context(|| format!("there is no name {index}"))?;
        Ok((text::string(name), file))
    }

    fn function(&mut self) -> Result<SourceFunction> {
        let entries = self.input.u64()?;
        if self.is_version_3 {
            let _timestamp = self.input.u64()?;
        }
        let name = self.input.u32()?;
        let (name, file) = self.name(name.into())?;
        Ok(SourceFunction { name, file: text::string(file), entries, body: self.body(0)? })
    }

    fn place(&mut self) -> Result<Place> {
        let discriminator = self.input.u16()?.into();
        Ok(Place { line: self.input.u16()?, discriminator })
    }

    fn body(&mut self, depth: usize) -> Result<SourceBody> {
        ensure!(depth < SourceBody::MAX_DEPTH, "calls are inlined more than {} deep", SourceBody::MAX_DEPTH);
        let mut body = SourceBody::default();
        let (positions, call_sites) = (self.input.u32()?, self.input.u32()?);
        for _ in 0..positions {
            let (place, targets, count) = (self.place()?, self.input.u32()?, self.input.u64()?);
            add(body.counts.entry(place).or_default(), count);
            add(&mut body.total, count);
            for _ in 0..targets {
                let (_histogram, callee, count) = (self.input.u32()?, self.input.u64()?, self.input.u64()?);
                add(body.targets.entry((place, self.name(callee)?.0)).or_default(), count);
            }
        }
        for _ in 0..call_sites {
            let (place, callee) = (self.place()?, self.input.u32()?);
            let inlined = self.body(depth + 1)?;
            add(&mut body.total, inlined.total);
            body.inlined.entry((place, self.name(callee.into())?.0)).or_default().absorb(inlined);
        }
        Ok(body)
    }
}
