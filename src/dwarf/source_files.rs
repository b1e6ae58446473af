//! The files that the header of a line table lists. A table gains some when code of another unit is inlined.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use gimli::Reader;
use gimli::constants::{self as dw, DwForm, DwLnct};
use rustc_hash::FxHashMap;

use super::line_program::LineHeader;
use super::sections::{Contribution, DebugSections, Sect, bytes_at};
use super::splice::Splicer;
use crate::address::{Bytes, bytes, push_uleb};

/// What each field of a folder or a file holds, and how.
type Fields = Vec<(DwLnct, DwForm)>;

/// Before DWARF 5. A folder has only the first.
const FIXED_FIELDS: [(DwLnct, DwForm); 4] = [
    (dw::DW_LNCT_path, dw::DW_FORM_string),
    (dw::DW_LNCT_directory_index, dw::DW_FORM_udata),
    (dw::DW_LNCT_timestamp, dw::DW_FORM_udata),
    (dw::DW_LNCT_size, dw::DW_FORM_udata),
];

#[derive(Clone, Default)]
struct SourceFile {
    /// Absolute, or from the folder of the compilation.
    path: PathBuf,
    digest: [u8; 16],
}

pub struct FileTable {
    /// Where the unit was compiled.
    folder: PathBuf,
    /// By their numbers, which start at 1 before DWARF 5.
    files: Vec<SourceFile>,
    numbers: FxHashMap<PathBuf, u32>,
    /// How many of the files are not new.
    old_count: usize,
    fields: Fields,
    offset_size: usize,
    /// Where the header has its length, in DWARF 5 the number of files, and the end of the last file.
    length_field: usize,
    count_field: Option<Range<usize>>,
    end: usize,
}

/// The additions to `.debug_line_str`.
pub struct LineStrings {
    old_size: usize,
    offsets: FxHashMap<Vec<u8>, usize>,
    pub added: Vec<u8>,
}

impl LineStrings {
    pub fn new(old_size: usize) -> Self {
        Self { old_size, offsets: FxHashMap::default(), added: Vec::new() }
    }

    fn offset_of(&mut self, text: &[u8]) -> usize {
        *self.offsets.entry(text.into()).or_insert_with(|| {
            self.added.extend(text.iter().chain(&[0]));
            self.old_size + self.added.len() - text.len() - 1
        })
    }
}

/// The size of a field that holds no text, unless that varies.
fn fixed_size(form: DwForm) -> Option<usize> {
    let forms = [dw::DW_FORM_data1, dw::DW_FORM_data2, dw::DW_FORM_data4, dw::DW_FORM_data8, dw::DW_FORM_data16];
    forms.iter().position(|&known| known == form).map(|power| 1 << power)
}

/// Reads the lists of a header.
struct NameReader<'a> {
    rest: Bytes<'a>,
    strings: &'a [u8],
    offset_size: usize,
}

impl NameReader<'_> {
    fn fields(&mut self) -> Result<Fields> {
        let count = self.rest.read_u8()?;
        ensure!(count > 0, "a list has no fields");
        (0..count).map(|_| Ok((DwLnct(self.rest.read_uleb128_u16()?), DwForm(self.rest.read_uleb128_u16()?)))).collect()
    }

    /// A list of `count` entries, or up to a zero. A path is joined to its own among the `folders`.
    fn list(
        &mut self,
        fields: &[(DwLnct, DwForm)],
        count: Option<u64>,
        folders: &[SourceFile],
    ) -> Result<Vec<SourceFile>> {
        let mut list = Vec::new();
        while count.map_or(self.rest.first() != Some(&0), |count| (list.len() as u64) < count) {
            let (mut file, mut folder) = (SourceFile::default(), 0);
            for &(content, form) in fields {
                let (number, data) = self.value(form)?;
                match content {
                    dw::DW_LNCT_path => file.path = OsStr::from_bytes(&data).into(),
                    dw::DW_LNCT_directory_index => folder = number as usize,
                    dw::DW_LNCT_MD5 => file.digest = data.try_into().unwrap_or_default(),
                    _ => {}
                }
            }
            if folder > 0 {
                file.path = folders.get(folder).context("a file is in no folder")?.path.join(file.path);
            }
            list.push(file);
        }
        Ok(list)
    }

    fn value(&mut self, form: DwForm) -> Result<(u64, Vec<u8>)> {
        let mut holder = match form {
            dw::DW_FORM_udata => return Ok((self.rest.read_uleb128()?, Vec::new())),
            dw::DW_FORM_string => return Ok((0, self.rest.read_null_terminated_slice()?.to_vec())),
            dw::DW_FORM_line_strp => bytes_at(self.strings, self.rest.read_uint(self.offset_size)? as usize)?,
            _ if let Some(size) = fixed_size(form) => {
                let data = self.rest.split(size)?.slice();
                return Ok((bytes(data).read_uint(size.min(8))?, data.into()));
            }
            _ => bail!("the form {form} is not supported"),
        };
        Ok((0, holder.read_null_terminated_slice()?.to_vec()))
    }
}

impl FileTable {
    /// Reads the table at `offset`, of a unit that was compiled in `folder`.
    pub fn read(sections: &DebugSections, offset: usize, folder: &Path) -> Result<Self> {
        let (Contribution { offset_size, end, .. }, mut program) = Contribution::read(sections[Sect::Line], offset)?;
        let body = end - program.len();
        let LineHeader { version, names, .. } = LineHeader::read(&mut program, offset_size)?;
        let mut reader = NameReader { rest: bytes(names), strings: sections[Sect::LineStr], offset_size };
        let position = |reader: &NameReader| end - program.len() - reader.rest.len();
        let (files, fields, count_field) = if version == 5 {
            let (fields, count) = (reader.fields()?, reader.rest.read_uleb128()?);
            let folders = reader.list(&fields, Some(count), &[])?;
            let (fields, start, count) = (reader.fields()?, position(&reader), reader.rest.read_uleb128()?);
            let count_field = start..position(&reader);
            (reader.list(&fields, Some(count), &folders)?, fields, Some(count_field))
        } else {
            let from_one = |list| [vec![SourceFile::default()], list].concat();
            let folders = from_one(reader.list(&FIXED_FIELDS[..1], None, &[])?);
            reader.rest.skip(1)?;
            (from_one(reader.list(&FIXED_FIELDS, None, &folders)?), FIXED_FIELDS.into(), None)
        };
        // Not every reader takes 0 for the number of a file.
        let numbers = files.iter().zip(0..).skip(1).map(|(file, number)| (folder.join(&file.path), number)).collect();
        let (length_field, end) = (body + if version == 5 { 4 } else { 2 }, position(&reader));
        let (folder, old_count) = (folder.into(), files.len());
        Ok(Self { folder, files, numbers, old_count, fields, offset_size, length_field, count_field, end })
    }

    /// The number here of the file that has `number` in the `other` table. It is added if need be.
    pub fn adopt(&mut self, other: &FileTable, number: u32) -> Result<u32> {
        let file = other.files.get(number as usize).filter(|file| !file.path.as_os_str().is_empty());
        let SourceFile { path, digest } = file.context("a file is not in its line table")?;
        Ok(*self.numbers.entry(other.folder.join(path)).or_insert_with(|| {
            self.files.push(SourceFile { path: way_between(&self.folder, &other.folder).join(path), digest: *digest });
            self.files.len() as u32 - 1
        }))
    }

    /// Puts the new files into the header. The length of the whole table is the caller's to set.
    pub fn write(&self, lines: &mut Splicer, strings: &mut LineStrings) -> Result<()> {
        let mut added = Vec::new();
        for file in &self.files[self.old_count..] {
            for &(content, form) in &self.fields {
                let text = if content == dw::DW_LNCT_path { file.path.as_os_str().as_bytes() } else { &[] };
                match form {
                    dw::DW_FORM_string => added.extend(text.iter().chain(&[0])),
                    dw::DW_FORM_line_strp => added.extend(&strings.offset_of(text).to_le_bytes()[..self.offset_size]),
                    dw::DW_FORM_data16 => added.extend(file.digest),
                    _ => added.resize(added.len() + fixed_size(form).unwrap_or(1), 0),
                }
            }
        }
        let mut length = bytes_at(lines.old, self.length_field)?.read_uint(self.offset_size)? as usize + added.len();
        if let Some(old) = self.count_field.clone().filter(|_| !added.is_empty()) {
            let mut count = Vec::new();
            push_uleb(&mut count, self.files.len() as u64);
            length = length + count.len() - old.len();
            lines.replace(old, count);
        }
        lines.replace(self.end..self.end, added);
        lines.patch(self.length_field, &length.to_le_bytes()[..self.offset_size]);
        Ok(())
    }
}

/// The path that leads from one folder to another. Reproducible builds state both relative to the top of the sources.
fn way_between(from: &Path, to: &Path) -> PathBuf {
    if from != to && (from.is_absolute() || to.is_absolute()) {
        return to.into();
    }
    let [from, to] = [from, to].map(|path| path.strip_prefix(".").unwrap_or(path));
    let shared = from.iter().zip(to).take_while(|(one, other)| one == other).count();
    from.iter().skip(shared).map(|_| OsStr::new("..")).chain(to.iter().skip(shared)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_found_from_the_folder_of_another_unit() {
        for (from, to, way) in [
            ("/a/b", "/a/b", ""),
            ("/a/b", "/a/c", "/a/c"),
            ("./src", "/a", "/a"),
            ("./src/x", "./src/y", "../y"),
            (".", "./lib", "lib"),
            ("src", ".", ".."),
        ] {
            assert_eq!(way_between(from.as_ref(), to.as_ref()), Path::new(way), "{from} to {to}");
        }
    }
}
