//! Cutting a line of fdata into its fields.

use crate::profile::text;

pub fn is_memory(line: &[u8]) -> bool {
    matches!(line, [b'3'..=b'5', ..])
}

pub fn last_field<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    let (rest, field) = line.split_at(line.iter().rposition(u8::is_ascii_whitespace).map_or(0, |space| space + 1));
    *line = rest.trim_ascii_end();
    field
}

pub fn field<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    let (field, rest) = line.split_at(line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len()));
    *line = rest.trim_ascii_start();
    field
}

pub fn name_length(line: &[u8]) -> usize {
    let mut length = 0;
    while let Some(found) = line.get(length..).and_then(|rest| memchr::memchr3(b' ', b'\t', b'\\', rest)) {
        if line[length + found] != b'\\' {
            return length + found;
        }
        length += found + 2;
    }
    line.len()
}

pub fn unescape(spelling: &[u8]) -> String {
    if memchr::memchr(b'\\', spelling).is_none() {
        return text::string(spelling);
    }
    let mut bytes = spelling.iter().copied();
    let plain =
        std::iter::from_fn(|| bytes.next().map(|byte| if byte == b'\\' { bytes.next().unwrap_or(byte) } else { byte }));
    text::string(&plain.collect::<Vec<u8>>())
}
