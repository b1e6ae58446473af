//! Reading other tools' command lines: response files, and what a link command writes.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// A response file may name others, and even itself.
const MAX_RESPONSE_FILES: usize = 2000;

/// Replaces each `@FILE` with the words in FILE, as compilers and linkers do. One that cannot be read stays as it is.
pub fn expand_response_files(words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut pending: Vec<_> = words.into_iter().collect();
    pending.reverse();
    let (mut expanded, mut files) = (Vec::new(), 0);
    while let Some(word) = pending.pop() {
        let path = word.as_bytes().strip_prefix(b"@").map(|name| Path::new(OsStr::from_bytes(name)));
        // Reading a pipe would take its words away from the linker.
        match path.filter(|path| files < MAX_RESPONSE_FILES && path.is_file()).and_then(|path| fs::read(path).ok()) {
            Some(text) => {
                files += 1;
                pending.extend(split(&text).into_iter().rev());
            }
            None => expanded.push(word),
        }
    }
    expanded
}

/// Unlike a shell, GCC has no comments here, and honours a backslash inside either kind of quotes.
fn split(text: &[u8]) -> Vec<OsString> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<Vec<u8>>, None);
    let mut bytes = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).iter().copied();
    while let Some(byte) = bytes.next() {
        if quote.is_none() && byte.is_ascii_whitespace() {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match byte {
            b'\\' => word.extend(bytes.next()),
            b'\'' | b'"' if quote.is_none() => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            _ => word.push(byte),
        }
    }
    words.into_iter().chain(word).map(OsString::from_vec).collect()
}

/// The files that a command with these arguments may link, the likeliest first. None if it makes no finished binary.
pub fn link_outputs(arguments: &[OsString]) -> Vec<PathBuf> {
    let driver = expand_response_files(arguments.iter().cloned());
    let for_linker = |index: usize| index > 0 && driver[index - 1] == "-Xlinker";
    let stops_early =
        |word: &OsString| ["-c", "-r", "--relocatable", "--version", "-###"].iter().any(|stop| word == stop);
    if driver.iter().enumerate().any(|(index, word)| stops_early(word) && !for_linker(index)) {
        return Vec::new();
    }
    let words = driver.iter().filter(|word| *word != "-Xlinker").flat_map(|word| {
        let listed = word.as_bytes().strip_prefix(b"-Wl,").map(|list| list.split(|&byte| byte == b','));
        listed.map_or(vec![word.clone()], |list| list.map(|part| OsStr::from_bytes(part).into()).collect())
    });
    let words = expand_response_files(words);
    let named = words.iter().enumerate().rev().filter_map(|(index, word)| match word.as_bytes() {
        b"-o" | b"--output" => words.get(index + 1).map(PathBuf::from),
        word => word.strip_prefix(b"--output=").or(word.strip_prefix(b"-o")).map(|name| OsStr::from_bytes(name).into()),
    });
    let outputs: Vec<_> = named.collect();
    if outputs.is_empty() { vec!["a.out".into()] } else { outputs }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outputs_of(line: &str) -> Vec<PathBuf> {
        link_outputs(&split(line.as_bytes()))
    }

    #[test]
    fn every_spelling_of_the_output_is_found() {
        for line in ["a.o -o x", "-ox a.o", "--output=x", "--output x", "-Wl,-z,now,-o,x", "-Xlinker -o -Xlinker x"] {
            assert_eq!(outputs_of(line), [Path::new("x")], "{line}");
        }
        assert_eq!(outputs_of("-o first -o second"), ["second", "first"].map(Path::new));
        assert_eq!(outputs_of("a.o -O2"), [Path::new("a.out")]);
        assert!(outputs_of("-c a.c -o a.o").is_empty() && outputs_of("-r a.o -o b.o").is_empty());
    }

    #[test]
    fn response_files_are_quoted_as_gcc_quotes_them() {
        let words = split("\u{feff}a\\ b 'c \\' d'\r\n\r\n\"e\"f '' #g".as_bytes());
        assert_eq!(words, ["a b", "c ' d", "ef", "", "#g"]);
    }

    #[test]
    fn a_response_file_that_names_itself_comes_to_an_end() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let word = format!("@{}", file.path().display());
        fs::write(&file, format!("x {word}")).unwrap();
        assert_eq!(expand_response_files([word.into()]).len(), MAX_RESPONSE_FILES + 1);
    }
}
