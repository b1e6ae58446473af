//! Python wheels: zip archives whose `RECORD` lists the hash and size of each file.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bstr::ByteSlice;
use rayon::prelude::*;
use sha2::{Digest, Sha256};
use zip::{PreparedZipFile, ZipArchive, ZipWriter};

use super::change::{FileChange, by_name};
use super::unpack::{EntryFacts, Unpacker};

pub struct Wheel {
    /// Where each entry has landed, in their order.
    names: Vec<PathBuf>,
    pub record: PathBuf,
}

impl Wheel {
    pub fn unpack(file: File, unpacker: &mut Unpacker) -> Result<Self> {
        let mut archive = ZipArchive::new(BufReader::new(file))?;
        ensure!(!archive.has_duplicate_names(), "two entries have the same name");
        unpacker.limit.check(archive.decompressed_size().map_or(0, |size| size.try_into().unwrap_or(u64::MAX)))?;
        let mut names = Vec::new();
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            let name = PathBuf::from(entry.name()?.as_ref());
            // Installers let scripts run whatever their mode, and make a file even of a link.
            let is_script = name.iter().nth(1).is_some_and(|folder| folder == "scripts");
            let mode = if is_script || entry.unix_mode().is_some_and(|mode| mode & 0o111 != 0) { 0o755 } else { 0o644 };
            let landed = match entry.is_dir() {
                true => unpacker.folder(&name, 0o755).map(|()| name.clone()),
                false => unpacker.file(&name, EntryFacts { size: entry.size(), mode, modified: None }, &mut entry),
            };
            names.push(landed.with_context(|| name.display().to_string())?);
        }
        let record = names.iter().find(|name| is_metadata(name, "RECORD")).cloned();
        Ok(Self { record: record.context("it is a zip archive but no wheel: it has no .dist-info/RECORD")?, names })
    }

    /// The signatures of `RECORD`, which a changed wheel goes without.
    pub fn signatures(&self) -> impl Iterator<Item = &PathBuf> {
        self.names.iter().filter(|name| is_metadata(name, "RECORD.jws") || is_metadata(name, "RECORD.p7s"))
    }

    /// `root` is where the wheel was unpacked.
    pub fn new_record(&self, root: &Path, changes: &[FileChange]) -> Result<Vec<u8>> {
        Ok(follow_in_record(&fs::read(root.join(&self.record))?, changes))
    }

    pub fn rewrite(&self, source: File, root: &Path, changes: &[FileChange], out: &mut File) -> Result<()> {
        let (record, mut contents) = (self.new_record(root, changes)?, by_name(changes));
        contents.insert(&self.record, &record);
        let (mut old, mut new) = (ZipArchive::new(BufReader::new(source))?, ZipWriter::new(BufWriter::new(out)));
        new.set_raw_comment(old.comment().into())?;
        let mut changed = Vec::new();
        for (index, content) in
            self.names.iter().enumerate().filter_map(|(at, name)| Some((at, contents.get(&**name)?)))
        {
            let entry = old.by_index_raw(index)?;
            changed.push((index, entry.name()?.into_owned(), entry.options(), *content));
        }
        let compressed = changed
            .into_par_iter()
            .map(|(index, name, options, content)| Ok((index, PreparedZipFile::from_data(name, options, content)?)));
        let mut compressed = compressed.collect::<Result<BTreeMap<_, _>>>()?;
        let signatures: Vec<_> = self.signatures().collect();
        for (index, _) in self.names.iter().enumerate().filter(|(_, name)| !signatures.contains(name)) {
            match compressed.remove(&index) {
                Some(entry) => new.add_prepared_file(entry)?,
                None => new.raw_copy_file(old.by_index_raw(index)?)?,
            }
        }
        Ok(new.finish()?.flush()?)
    }
}

fn is_metadata(path: &Path, name: &str) -> bool {
    let is_at_top = |folder: &Path| folder.iter().count() == 1 && folder.extension() == Some("dist-info".as_ref());
    path.ends_with(name) && path.parent().is_some_and(is_at_top)
}

/// A row is a path, perhaps in quotes, a hash and a size. The other rows keep their bytes.
fn follow_in_record(record: &[u8], changes: &[FileChange]) -> Vec<u8> {
    let contents = by_name(changes);
    let follow = |line: &[u8]| {
        let row = line.trim_ascii_end();
        let written = row.rsplitn_str(3, ",").nth(2)?;
        let name = written.strip_prefix("\u{feff}".as_bytes()).unwrap_or(written);
        let quoted = name.strip_prefix(b"\"").and_then(|name| name.strip_suffix(b"\""));
        let name = quoted.map_or(name.to_vec(), |name| name.replace("\"\"", "\""));
        let name = Path::new(OsStr::from_bytes(&name));
        let content = contents.get(name.strip_prefix(".").unwrap_or(name))?;
        let rest = format!(",sha256={},{}", URL_SAFE_NO_PAD.encode(Sha256::digest(content)), content.len());
        Some([written, rest.as_bytes(), &line[row.len()..]].concat())
    };
    record.lines_with_terminator().flat_map(|line| follow(line).unwrap_or_else(|| line.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_found_however_it_is_written() {
        let names = ["a.so", "b,\"c\".so"].map(PathBuf::from);
        let old = "\u{feff}a.so,md5=x,1\r\n\r\nx/a.so,md5=x,1\r\n\"b,\"\"c\"\".so\",md5=x,1";
        let new = follow_in_record(old.as_bytes(), &[FileChange { names: &names, content: b"" }]);
        let empty = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU,0";
        assert_eq!(new.as_bstr(), format!("\u{feff}a.so,{empty}\r\n\r\nx/a.so,md5=x,1\r\n\"b,\"\"c\"\".so\",{empty}"));
    }
}
