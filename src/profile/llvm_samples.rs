//! LLVM's text sample profiles: counts by source line, nested as the functions were inlined.
//!
//! ```text
//! step:126:0            name, total, entries
//!  5.1: 21 foo:21       line offset and discriminator, count, call targets
//!  9: mix:6             an inlined callee, whose lines are indented once more
//!   1: 6
//! ```

use anyhow::{Context, Result, ensure};

use super::text::{self, decimal};
use super::{Extension, Profile, SourceBody, SourceFunction, SourceLine, Sum, add};

pub fn recognises(data: &[u8]) -> bool {
    heading(text::first_line(data)).is_ok()
}

/// Whether this is one of LLVM's binary encodings of the same thing.
pub fn is_binary(bytes: &[u8]) -> bool {
    bytes.get(2..9) == Some(b"\xd0\xb1\xf4\xc9\x94\xa8\x53")
}

pub fn parse<X: Extension>(bytes: &[u8]) -> Result<Profile<X>> {
    let mut reader = NestingReader::default();
    text::each_line(bytes, |line| reader.line(line))?;
    reader.close_to(0);
    Ok(Profile { source: reader.functions, ..Profile::default() })
}

#[derive(Default)]
struct NestingReader {
    functions: Vec<SourceFunction>,
    /// The inlined callees that are still being read, outermost first.
    open: Vec<((SourceLine, String), SourceBody)>,
}

impl NestingReader {
    fn line(&mut self, line: &[u8]) -> Result<()> {
        let content = line.trim_ascii_start();
        let Some(depth) = (line.len() - content.len()).checked_sub(1) else {
            self.close_to(0);
            self.functions.push(heading(line)?);
            return Ok(());
        };
        if content.starts_with(b"!") {
            let has_probes = content.starts_with(b"!CFGChecksum");
            ensure!(!has_probes, "this profile counts pseudo-probes; only profiles by source line can be read");
            return Ok(());
        }
        ensure!(depth <= self.open.len(), "the line is indented too far");
        ensure!(depth < SourceBody::MAX_DEPTH, "calls are inlined more than {} deep", SourceBody::MAX_DEPTH);
        self.close_to(depth);
        let (place, rest) = text::split_once(content, b':').context("expected LINE: COUNT")?;
        let (place, rest) = (parse_place(place)?, rest.trim_ascii_start());
        let body = self.innermost().context("no function has been named yet")?;
        match rest {
            [b'0'..=b'9', ..] => counts(body, place, rest)?,
            _ if rest.starts_with(b"vtables ") => {}
            _ => {
                let (callee, total) = text::split_last(rest, b':').context("expected a count or CALLEE:TOTAL")?;
                let body = SourceBody { total: decimal(total)?, ..SourceBody::default() };
                self.open.push(((place, text::string(callee)), body));
            }
        }
        Ok(())
    }

    fn innermost(&mut self) -> Option<&mut SourceBody> {
        let function = self.functions.last_mut()?;
        Some(self.open.last_mut().map_or(&mut function.body, |(_, body)| body))
    }

    fn close_to(&mut self, depth: usize) {
        while self.open.len() > depth
            && let Some((site, mut body)) = self.open.pop()
            && let Some(caller) = self.innermost()
        {
            caller.inlined.entry(site).or_default().absorb(&mut body);
        }
    }
}

fn heading(line: &[u8]) -> Result<SourceFunction> {
    let fields =
        text::split_last(line, b':').and_then(|(rest, entries)| Some((text::split_last(rest, b':')?, entries)));
    let ((name, total), entries) = fields.context("expected NAME:TOTAL:ENTRIES")?;
    let name = text::string(name);
    // In a calling context, `[main:3 @ step]`, the lines belong to the last function.
    let context = name.strip_prefix('[').and_then(|context| context.strip_suffix(']'));
    let name = context.and_then(|context| context.rsplit(" @ ").next()).unwrap_or(&name).to_owned();
    let body = SourceBody { total: decimal(total)?, ..SourceBody::default() };
    Ok(SourceFunction { name, file: String::new(), entries: decimal(entries)?, body })
}

fn parse_place(word: &[u8]) -> Result<SourceLine> {
    let (line, discriminator) = text::split_once(word, b'.').unwrap_or((word, b"0"));
    Ok(SourceLine { line: decimal(line)?, discriminator: decimal(discriminator)? })
}

fn counts(body: &mut SourceBody, place: SourceLine, line: &[u8]) -> Result<()> {
    let mut words = text::words(line);
    add(body.counts.entry(place).or_default(), decimal(words.next().unwrap_or_default())?);
    // A callee's name may hold spaces and colons: it ends at a colon followed by a whole number.
    let mut name = Vec::new();
    for word in words {
        match text::split_last(word, b':').and_then(|(end, count)| Some((end, decimal(count).ok()?))) {
            Some((end, count)) => {
                name.extend(end);
                add(body.targets.entry((place, text::string(&std::mem::take(&mut name)))).or_default(), count);
            }
            None => name.extend(word.iter().chain(b" ")),
        }
    }
    ensure!(name.is_empty(), "the call target {} has no count", text::quoted(name.trim_ascii_end()));
    Ok(())
}
