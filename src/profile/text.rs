//! Lines and numbers, as every text format reads them.

use anyhow::{Context, Result, anyhow};

/// The lines that are not blank, with their numbers, less a byte-order mark and trailing white space.
fn filled_lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let text = without_byte_order_mark(text);
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', text).chain([text.len()]);
    let all = ends.map(move |end| text[std::mem::replace(&mut start, end + 1)..end].trim_ascii_end());
    (1..).zip(all).filter(|(_, line)| !line.is_empty())
}

pub fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

/// The lines that are neither blank nor `#` comments, with their numbers.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    filled_lines(text).filter(|(_, line)| !line.trim_ascii_start().starts_with(b"#"))
}

/// Calls `read` on each of the [`lines`], and puts the line number on its errors.
pub fn each_line<'a>(text: &'a [u8], mut read: impl FnMut(&'a [u8]) -> Result<()>) -> Result<()> {
    lines(text).try_for_each(|(number, line)| read(line).with_context(|| format!("line {number}")))
}

/// The first line that is neither blank nor a comment, by which formats are told apart; empty if there is none.
pub fn first_line(text: &[u8]) -> &[u8] {
    lines(text).next().map_or(&[], |(_, line)| line)
}

/// With a bare CR for a line end, the whole file would pass for one header or comment.
pub fn has_bare_cr(text: &[u8]) -> bool {
    filled_lines(text).next().is_some_and(|(_, line)| line.contains(&b'\r'))
}

pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

pub fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    text.iter().position(|&byte| byte == separator).map(|at| (&text[..at], &text[at + 1..]))
}

pub fn split_last(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memrchr(separator, text).map(|at| (&text[..at], &text[at + 1..]))
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    split_once(bytes, 0).map_or(bytes, |(text, _)| text)
}

pub fn string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The start of some input, quoted for a message.
pub fn quoted(bytes: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&bytes[..bytes.len().min(60)]))
}

pub fn decimal<T: TryFrom<u64>>(word: &[u8]) -> Result<T> {
    digits(word, 10).ok_or_else(|| bad_number("decimal", word))
}

/// A hex number, with or without `0x`.
pub fn hex<T: TryFrom<u64>>(word: &[u8]) -> Result<T> {
    let number = if let [b'0', b'x' | b'X', number @ ..] = word { number } else { word };
    digits(number, 16).ok_or_else(|| bad_number("hex", word))
}

fn digits<T: TryFrom<u64>>(word: &[u8], radix: u32) -> Option<T> {
    let push = |value: u64, &digit: &u8| {
        value.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
    };
    word.iter().try_fold(0, push).filter(|_| !word.is_empty())?.try_into().ok()
}

#[cold]
fn bad_number(kind: &str, word: &[u8]) -> anyhow::Error {
    match word {
        [] => anyhow!("a {kind} number is missing"),
        _ => anyhow!("{} is not a {kind} number, or is out of range", quoted(word)),
    }
}
