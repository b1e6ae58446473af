//! Rewrites one unit.

use std::rc::Rc;

use anyhow::{Context, Result};
use gimli::constants as dw;

use super::changes::{Changes, Site, Target};
use super::copies::{Copies, Ranges};
use super::functions;
use super::split::{Split, SplitChanges};
use super::survey::Survey;
use super::unit::{Abbreviations, Attributes, Contribution, Header, Id, Sections, Unit, bytes_at};
use super::writer::Writer;

#[derive(Default)]
pub struct Rewritten {
    pub start: usize,
    pub changes: Changes,
    pub new_code: Ranges,
    /// The offset of the line table, if the unit has new code.
    pub lines: Option<usize>,
    /// Whether gdb puts a function's breakpoint on its very entry if that has a line.
    pub breaks_on_entries: bool,
    pub split: Option<SplitChanges>,
    /// The first thing that went wrong.
    pub trouble: Option<anyhow::Error>,
    pub name: String,
}

/// Rewrites units one after another, which often share their abbreviations.
pub struct Rewriter<'a> {
    sections: &'a Sections<'a>,
    copies: &'a Copies<'a>,
    split: &'a Split<'a>,
    last: Option<((u64, gimli::Encoding), Rc<Abbreviations<'a>>)>,
}

impl<'a> Rewriter<'a> {
    pub fn new(sections: &'a Sections, copies: &'a Copies, split: &'a Split) -> Self {
        Self { sections, copies, split, last: None }
    }

    pub fn rewrite(&mut self, section: Id, start: usize) -> Rewritten {
        let mut out = Rewritten { start, ..Rewritten::default() };
        if let Err(error) = self.try_rewrite(section, &mut out) {
            out.trouble = Some(error);
        }
        out
    }

    fn abbreviations(&mut self, header: &Header) -> Result<Rc<Abbreviations<'a>>> {
        let key = (header.abbreviations, header.encoding);
        let table = match self.last.take().filter(|last| last.0 == key) {
            Some(last) => last.1,
            None => Abbreviations::read(self.sections[Id::Abbrev], header).context("bad abbreviations")?.into(),
        };
        self.last = Some((key, table.clone()));
        Ok(table)
    }

    fn try_rewrite(&mut self, section: Id, out: &mut Rewritten) -> Result<()> {
        let (extent, body) = Contribution::read(self.sections[section], out.start)?;
        let header = Header::read(section, extent, body)?;
        let abbreviations = self.abbreviations(&header)?;
        let (unit, root) = Unit::new(header, self.sections, &abbreviations)?;
        out.name = name_of(&unit, &root);
        match unit.ranges(&root) {
            Ok(old) if section == Id::Info => out.new_code = self.copies.table.scope(&old.unwrap_or_default()),
            other => out.trouble = other.err(),
        }
        let mut writer = Writer::new(unit);
        follow_macros(&mut writer, &root);
        if !out.new_code.is_empty() {
            out.lines = root.value(dw::DW_AT_stmt_list).map(|offset| offset as usize);
            if let Some(id) = header.dwo_id.or(root.value(dw::DW_AT_GNU_dwo_id)) {
                match self.split.rewrite(id, &mut writer, &root, self.copies, out) {
                    Ok(changes) => out.split = Some(changes),
                    Err(error) => out.trouble = Some(error),
                }
            }
        }
        out.changes = rewrite_entries(writer, &root, self.copies, out);
        Ok(())
    }
}

fn name_of(unit: &Unit, root: &Attributes) -> String {
    let names = [dw::DW_AT_name, dw::DW_AT_dwo_name, dw::DW_AT_GNU_dwo_name];
    let name = names.iter().find_map(|&name| unit.string(root.get(name)?));
    String::from_utf8_lossy(name.unwrap_or_default()).into_owned()
}

/// Adjusts the old entries of a unit or of its split half, and adds those of the copies.
pub fn rewrite_entries(mut writer: Writer, root: &Attributes, copies: &Copies, out: &mut Rewritten) -> Changes {
    let unit = writer.unit;
    let mut survey = Survey::new(&mut writer, copies, &out.new_code);
    let surveyed = survey.run();
    let Survey { moved, has_location_lists, trouble, .. } = survey;
    let producer = root.get(dw::DW_AT_producer).and_then(|producer| unit.string(producer)).unwrap_or_default();
    out.breaks_on_entries |=
        root.is_assembly() || has_location_lists && memchr::memmem::find(producer, b"clang").is_none();
    let described = surveyed.and_then(|()| functions::describe(&mut writer, copies, &moved));
    if described.is_err() {
        writer.discard_new_entries();
    }
    out.trouble = out.trouble.take().or(described.err()).or(trouble);
    writer.finish()
}

/// A unit's macros name its line table too.
fn follow_macros(writer: &mut Writer, root: &Attributes) {
    const HAS_LONG_OFFSETS: u8 = 1;
    const HAS_LINE_OFFSET: u8 = 2;
    let Some(start) = root.value(dw::DW_AT_macros).or(root.value(dw::DW_AT_GNU_macros)) else { return };
    let Ok(header) = bytes_at(writer.unit.sections[Id::Macro], start) else { return };
    let [_, _, flags, rest @ ..] = header.slice() else { return };
    let width = if flags & HAS_LONG_OFFSETS == 0 { 4 } else { 8 };
    if let Some(field) = rest.get(..width).filter(|_| flags & HAS_LINE_OFFSET != 0) {
        let offset = field.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte));
        writer.changes.link(Site::Old(Id::Macro, start as usize + 3), width as u8, Target::Old(Id::Line, offset));
    }
}
