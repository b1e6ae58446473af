//! Propeller's cluster profiles, versions 0 and 1, as `clang -fbasic-block-sections=list=` takes them.
//!
//! ```text
//! v1
//! m left.cpp                  the next function's compile unit
//! f step alias                a function
//! c 0 2 1                     a cluster of block ids, in layout order
//! g 0:9,2:8,1:1 2:8 1:1       each block's count, then its edges'
//! h 0:9cbd18e3de400000 ...    block hashes
//! ```

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result, bail, ensure};

use super::text::{self, decimal, hex};
use super::{Extension, Profile, PropellerFunction, PropellerId, PropellerPlan};

pub fn recognises(data: &[u8]) -> bool {
    let line = text::first_line(data);
    matches!(line, [b'!' | b'@', ..]) || matches!(line, [b'v', version @ ..] if decimal::<u32>(version).is_ok())
}

pub fn parse<X: Extension>(bytes: &[u8]) -> Result<Profile<X>> {
    let mut reader = ClusterReader::default();
    text::each_line(bytes, |line| reader.line(line.trim_ascii_start()))?;
    reader.finish_function();
    Ok(Profile { propeller: reader.functions, ..Profile::default() })
}

#[derive(Default)]
struct ClusterReader {
    version: Option<u32>,
    functions: Vec<PropellerFunction>,
    next_module: String,
    plan: PropellerPlan,
    clustered: BTreeSet<PropellerId>,
}

impl ClusterReader {
    fn line(&mut self, line: &[u8]) -> Result<()> {
        match (self.version, line) {
            (_, [b'@', ..]) => Ok(()),
            (None, [b'v', version @ ..]) => {
                let version = decimal(version)?;
                ensure!(version <= 1, "Propeller version {version} is unknown; 0 and 1 can be read");
                self.version = Some(version);
                Ok(())
            }
            (Some(1), [specifier, values @ ..]) => self.version_1(*specifier, values.trim_ascii_start()),
            _ => {
                self.version = Some(0);
                self.version_0(line)
            }
        }
    }

    fn version_0(&mut self, line: &[u8]) -> Result<()> {
        if let Some(ids) = line.strip_prefix(b"!!") {
            return self.cluster(ids);
        }
        let function = line.strip_prefix(b"!").context("expected ! or !!; a version 1 profile starts with v1")?;
        let (names, module) = text::split_once(function.trim_ascii_start(), b' ').unwrap_or((function, b""));
        if !module.is_empty() {
            let path = module.trim_ascii_start().strip_prefix(b"M=").context("expected M= after the names")?;
            self.next_module = text::string(path);
        }
        self.start_function(names.trim_ascii().split(|&byte| byte == b'/'))
    }

    fn version_1(&mut self, specifier: u8, values: &[u8]) -> Result<()> {
        match specifier {
            b'm' => {
                ensure!(!values.is_empty(), "the module has no name");
                self.next_module = text::string(values);
            }
            b'f' => self.start_function(text::words(values))?,
            b'c' => self.cluster(values)?,
            b'p' => {
                self.function()?;
                self.plan.clone_paths.push(text::words(values).map(decimal).collect::<Result<_>>()?);
            }
            b'g' => text::words(values).try_for_each(|block| self.counts(block))?,
            b'h' => {
                for word in text::words(values) {
                    let (id, hash) = text::split_once(word, b':').context("expected ID:HASH")?;
                    self.function()?.hashes.insert(decimal(id)?, hex(hash)?);
                }
            }
            b't' => {
                self.function()?;
                for word in text::words(values) {
                    let site = text::split_once(word, b',').or_else(|| text::split_once(word, b'@'));
                    let (id, calls) = site.context("expected ID,CALLS")?;
                    self.plan.prefetch_targets.push((block_id(id)?, decimal(calls)?));
                }
            }
            // A function's GUID and prefetch hints say nothing about counts, and clang 22 refuses both.
            b'u' | b'i' => {}
            _ => bail!("{} is not a Propeller specifier", text::quoted(&[specifier])),
        }
        Ok(())
    }

    fn start_function<'a>(&mut self, names: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        self.finish_function();
        let names: Vec<String> = names.filter(|name| !name.is_empty()).map(text::string).collect();
        ensure!(!names.is_empty(), "the function has no name");
        let module = std::mem::take(&mut self.next_module).trim_start_matches("./").to_owned();
        self.functions.push(PropellerFunction { names, module, ..PropellerFunction::default() });
        Ok(())
    }

    fn finish_function(&mut self) {
        self.clustered.clear();
        let plan = std::mem::take(&mut self.plan);
        if let Some(function) = self.functions.last_mut().filter(|_| plan != PropellerPlan::default()) {
            function.plans.insert(plan, 1);
        }
    }

    fn function(&mut self) -> Result<&mut PropellerFunction> {
        self.functions.last_mut().context("no function has been named yet")
    }

    fn cluster(&mut self, ids: &[u8]) -> Result<()> {
        self.function()?;
        let cluster: Vec<PropellerId> = text::words(ids).map(block_id).collect::<Result<_>>()?;
        for &id in &cluster {
            ensure!(self.clustered.insert(id), "block {id} is in the clusters twice");
        }
        self.plan.clusters.push(cluster);
        Ok(())
    }

    fn counts(&mut self, block: &[u8]) -> Result<()> {
        let function = self.function()?;
        let mut source = None;
        for item in block.split(|&byte| byte == b',') {
            let (id, count) = text::split_once(item, b':').context("expected ID:COUNT")?;
            let (id, count) = (block_id(id)?, decimal(count)?);
            match source {
                None => function.blocks.insert(*source.insert(id), count),
                Some(source) => function.edges.insert((source, id), count),
            };
        }
        Ok(())
    }
}

fn block_id(word: &[u8]) -> Result<PropellerId> {
    let (base, clone) = text::split_once(word, b'.').unwrap_or((word, b"0"));
    Ok(PropellerId { base: decimal(base)?, clone: decimal(clone)? })
}

impl std::fmt::Display for PropellerId {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.clone {
            0 => write!(out, "{}", self.base),
            clone => write!(out, "{}.{clone}", self.base),
        }
    }
}

/// Whether no function is there in two builds: clang refuses a function that is given twice.
pub fn can_hold(functions: &[PropellerFunction]) -> bool {
    let mut seen = BTreeSet::new();
    functions.iter().all(|function| seen.insert((function.names.first(), &function.module)))
}

pub fn write(functions: &[PropellerFunction], out: &mut impl Write) -> Result<()> {
    writeln!(out, "v1")?;
    for function in functions {
        if !function.module.is_empty() {
            writeln!(out, "m {}", function.module)?;
        }
        write_line(out, 'f', &function.names)?;
        if let Some(plan) = function.plan() {
            plan.clone_paths.iter().try_for_each(|path| write_line(out, 'p', path))?;
            plan.clusters.iter().try_for_each(|cluster| write_line(out, 'c', cluster))?;
            for (id, calls) in &plan.prefetch_targets {
                writeln!(out, "t {id},{calls}")?;
            }
        }
        let counts = function.blocks.iter().map(|(&id, count)| {
            let edges = function.edges.range((id, PropellerId::default())..).take_while(|((from, _), _)| *from == id);
            edges.fold(format!("{id}:{count}"), |text, ((_, to), count)| format!("{text},{to}:{count}"))
        });
        write_line(out, 'g', counts)?;
        write_line(out, 'h', function.hashes.iter().map(|(id, hash)| format!("{id}:{hash:x}")))?;
    }
    Ok(())
}

fn write_line(out: &mut impl Write, specifier: char, values: impl IntoIterator<Item: ToString>) -> Result<()> {
    let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    if !values.is_empty() {
        writeln!(out, "{specifier} {}", values.join(" "))?;
    }
    Ok(())
}
