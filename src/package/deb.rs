//! Debian packages: an `ar` archive that holds a tar archive of control files and one of data.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result};
use bstr::ByteSlice;
use md5::{Digest, Md5};

use super::change::{FileChange, by_name};
use super::tarball::TarIndex;
use super::unpack::Unpacker;

const CONTROL: &[u8] = b"control.tar";
const DATA: &[u8] = b"data.tar";
const SIGNATURE: &[u8] = b"_gpg";

pub struct Deb {
    /// Where the control files were unpacked.
    pub control_folder: PathBuf,
    control: TarIndex,
    pub data: TarIndex,
    /// A changed package goes without its signatures.
    pub is_signed: bool,
}

impl Deb {
    pub fn unpack(file: File, unpacker: &mut Unpacker, control_folder: PathBuf) -> Result<Self> {
        let (mut archive, mut control, mut data, mut is_signed) = (ar::Archive::new(file), None, None, false);
        while let Some(member) = archive.next_entry() {
            let mut member = member?;
            let name = member.header().identifier().to_vec();
            let blame = || name.to_str_lossy().into_owned();
            if name.starts_with(CONTROL) {
                let mut unpacker = Unpacker::new(&control_folder, unpacker.limit).with_context(blame)?;
                control = Some(TarIndex::unpack(&mut member, &mut unpacker).with_context(blame)?);
            } else if name.starts_with(DATA) {
                anyhow::ensure!(data.is_none(), "it has two archives of data");
                data = Some(TarIndex::unpack(&mut member, unpacker).with_context(blame)?);
            }
            is_signed |= name.starts_with(SIGNATURE);
        }
        let (control, data) = control.zip(data).context("it lacks control.tar or data.tar")?;
        Ok(Self { control_folder, control, data, is_signed })
    }

    /// The control files that follow the data, with their new content. `root` is where the data was unpacked.
    pub fn new_control_files(&self, root: &Path, changes: &[FileChange]) -> Result<Vec<(PathBuf, Vec<u8>)>> {
        let mut growth = 0;
        for change in changes {
            growth += change.content.len().div_ceil(1024) as i64;
            growth -= root.join(&change.names[0]).metadata()?.len().div_ceil(1024) as i64;
        }
        let mut files = Vec::new();
        for name in ["control", "md5sums"].map(PathBuf::from) {
            if self.control.can_replace(slice::from_ref(&name)) {
                let old = fs::read(self.control_folder.join(&name))?;
                let new = if name == Path::new("control") { grow(&old, growth) } else { follow_in_sums(&old, changes) };
                files.push((name, new));
            }
        }
        Ok(files)
    }

    pub fn rewrite(&self, source: File, root: &Path, changes: &[FileChange], out: &mut File) -> Result<()> {
        let files = self.new_control_files(root, changes)?;
        let control = files.iter().map(|(name, content)| FileChange { names: slice::from_ref(name), content });
        let control: Vec<_> = control.collect();
        let (mut old, mut new) = (ar::Archive::new(source), ar::Builder::new(BufWriter::new(out)));
        while let Some(member) = old.next_entry() {
            let mut member = member?;
            let mut header = member.header().clone();
            let (index, changes) = match header.identifier() {
                name if name.starts_with(CONTROL) => (&self.control, &control[..]),
                name if name.starts_with(DATA) => (&self.data, changes),
                name if name.starts_with(SIGNATURE) => continue,
                _ => {
                    new.append(&header, member)?;
                    continue;
                }
            };
            // The header comes first, and needs the size.
            let mut packed = BufWriter::new(tempfile::tempfile()?);
            index.rewrite(&mut member, changes, None, &mut packed)?;
            let mut packed = packed.into_inner().map_err(io::IntoInnerError::into_error)?;
            header.set_size(packed.stream_position()?);
            packed.rewind()?;
            new.append(&header, packed)?;
        }
        Ok(new.into_inner()?.flush()?)
    }
}

fn edit_lines(text: &[u8], edit: impl Fn(&[u8]) -> Option<Vec<u8>>) -> Vec<u8> {
    let edit_line = |line: &[u8]| {
        let words = line.trim_ascii_end();
        edit(words).map_or_else(|| line.to_vec(), |new| [&new, &line[words.len()..]].concat())
    };
    text.lines_with_terminator().flat_map(edit_line).collect()
}

/// Adding to the size, in KiB, keeps the packager's own way of counting.
fn grow(control: &[u8], growth: i64) -> Vec<u8> {
    edit_lines(control, |line| {
        let (field, value) = line.to_str().ok()?.split_once(':')?;
        let size: u64 = value.trim().parse().ok().filter(|_| field.eq_ignore_ascii_case("Installed-Size"))?;
        Some(format!("{field}: {}", size.saturating_add_signed(growth)).into_bytes())
    })
}

/// A line is 32 digits, two more characters and a path.
fn follow_in_sums(sums: &[u8], changes: &[FileChange]) -> Vec<u8> {
    let contents = by_name(changes);
    edit_lines(sums, |line| {
        let name = Path::new(OsStr::from_bytes(line.get(34..)?));
        let content = contents.get(name.strip_prefix(".").or(name.strip_prefix("/")).unwrap_or(name))?;
        Some([format!("{:032x}", u128::from_be_bytes(Md5::digest(content).into())).as_bytes(), &line[32..]].concat())
    })
}
