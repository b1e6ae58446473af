//! As much YAML as profiles are written in: block and flow collections and one-line scalars.
//!
//! The caller says what it expects next and borrows scalars from the file, so no tree or token is ever built. A
//! general parser, such as `saphyr`, is several times slower.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use crate::profile::text;

const MAX_DEPTH: usize = 64;

pub struct Parser<'a> {
    text: &'a [u8],
    position: usize,
    line_start: usize,
    /// The column of the innermost block mapping's keys.
    key_column: Option<usize>,
    in_flow: bool,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Starts at the first document's content.
    pub fn new(text: &'a [u8]) -> Self {
        let text = text::without_byte_order_mark(text);
        let mut parser = Parser { text, position: 0, line_start: 0, key_column: None, in_flow: false, depth: 0 };
        while parser.peek() == Some(b'%') {
            parser.skip_line();
        }
        if parser.rest().starts_with(b"---") {
            parser.position += 3;
        }
        parser
    }

    pub fn line_number(&self) -> usize {
        1 + memchr::memchr_iter(b'\n', self.text[..self.position].trim_ascii_end()).count()
    }

    /// Checks that nothing but an end marker is left.
    pub fn finish(&mut self) -> Result<()> {
        if self.peek().is_some() && self.rest().starts_with(b"...") {
            self.position += 3;
        }
        if self.peek().is_some() {
            self.position += 1;
            bail!("unexpected text: it is wrongly indented, or starts a second document");
        }
        Ok(())
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.position..]
    }

    fn column(&self) -> usize {
        self.position - self.line_start
    }

    fn skip_line(&mut self) {
        self.position += memchr::memchr(b'\n', self.rest()).unwrap_or(self.rest().len());
    }

    /// Moves to the next byte that is neither white space nor comment.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.position)? {
                b' ' | b'\t' | b'\r' => self.position += 1,
                b'\n' => {
                    self.position += 1;
                    self.line_start = self.position;
                }
                b'#' => self.skip_line(),
                byte => return Some(byte),
            }
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.position += usize::from(found);
        found
    }

    fn is_blank(&self, position: usize) -> bool {
        self.text.get(position).is_none_or(u8::is_ascii_whitespace)
    }

    fn at_item(&mut self) -> bool {
        !self.in_flow && self.peek() == Some(b'-') && self.is_blank(self.position + 1)
    }

    /// Whether the value is left out, so that the next text belongs to an outer collection.
    fn at_nothing(&mut self) -> bool {
        match self.peek() {
            None => true,
            Some(byte) if self.in_flow => matches!(byte, b',' | b']' | b'}'),
            Some(_) => {
                self.key_column.is_some_and(|keys| self.column() < keys || (self.column() == keys && !self.at_item()))
            }
        }
    }

    /// Reads a mapping. `entry` must read or skip the value of the key that it is given.
    pub fn mapping(&mut self, mut entry: impl FnMut(&mut Self, &[u8]) -> Result<()>) -> Result<()> {
        let mut read_entry = |parser: &mut Self| {
            let key = parser.token()?;
            ensure!(parser.text.get(parser.position) == Some(&b':'), "expected a colon after {}", text::quoted(&key));
            parser.position += 1;
            entry(parser, &key)
        };
        if self.at_nothing() {
            return Ok(());
        }
        if self.eat(b'{') {
            return self.flow(b'}', read_entry);
        }
        ensure!(!self.in_flow, "expected {{");
        let column = self.column();
        let outer = self.key_column.replace(column);
        while self.peek().is_some()
            && self.column() == column
            && !matches!(self.rest(), [b'.', b'.', b'.', ..] | [b'-', b'-', b'-', ..])
        {
            read_entry(self)?;
        }
        self.key_column = outer;
        Ok(())
    }

    /// Reads a sequence. `item` must read or skip one value.
    pub fn sequence(&mut self, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if self.at_nothing() {
            return Ok(());
        }
        if self.eat(b'[') {
            return self.flow(b']', item);
        }
        ensure!(self.at_item(), "expected a list");
        let column = self.column();
        while self.at_item() && self.column() == column {
            self.position += 1;
            item(self)?;
        }
        Ok(())
    }

    fn flow(&mut self, closer: u8, mut item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let outer = std::mem::replace(&mut self.in_flow, true);
        while !self.eat(closer) {
            item(self)?;
            ensure!(self.eat(b',') || self.peek() == Some(closer), "expected a comma or {}", char::from(closer));
        }
        self.in_flow = outer;
        Ok(())
    }

    pub fn scalar(&mut self) -> Result<Cow<'a, [u8]>> {
        if self.at_nothing() { Ok(Cow::Borrowed(&[])) } else { self.token() }
    }

    /// A whole number, in hex if it starts with `0x`.
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let word = self.scalar()?;
        if word.starts_with(b"0x") { text::hex(&word) } else { text::decimal(&word) }
    }

    pub fn skip_value(&mut self) -> Result<()> {
        self.depth += 1;
        ensure!(self.depth <= MAX_DEPTH, "values are nested more than {MAX_DEPTH} deep");
        if self.at_nothing() {
        } else if self.peek() == Some(b'[') || self.at_item() {
            self.sequence(Self::skip_value)?;
        } else if self.peek() == Some(b'{') || self.at_key()? {
            self.mapping(|parser, _| parser.skip_value())?;
        } else {
            self.token()?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn at_key(&mut self) -> Result<bool> {
        let start = self.position;
        self.token()?;
        Ok(self.text.get(std::mem::replace(&mut self.position, start)) == Some(&b':'))
    }

    fn token(&mut self) -> Result<Cow<'a, [u8]>> {
        if let Some(quote @ (b'\'' | b'"')) = self.peek() {
            return self.quoted(quote).map(Cow::Owned);
        }
        let start = self.position;
        while let Some(&byte) = self.text.get(self.position) {
            match byte {
                b'\n' => break,
                b':' if self.is_blank(self.position + 1) => break,
                b'#' if self.is_blank(self.position - 1) => break,
                b',' | b']' | b'}' if self.in_flow => break,
                _ => self.position += 1,
            }
        }
        Ok(Cow::Borrowed(self.text[start..self.position].trim_ascii_end()))
    }

    fn quoted(&mut self, quote: u8) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        self.position += 1;
        loop {
            let rest = self.rest();
            let end = memchr::memchr3(quote, b'\\', b'\n', rest).filter(|&end| rest[end] != b'\n');
            let (plain, special) = rest.split_at(end.context("a quotation is not closed")?);
            value.extend(plain);
            let length = match (quote, special) {
                (b'\'', [b'\'', b'\'', ..]) | (b'"', [b'\\', b'"' | b'\\', ..]) => {
                    value.push(special[1]);
                    2
                }
                (b'"', [b'\\', b'x', high, low, ..]) => {
                    value.push(text::hex(&[*high, *low])?);
                    4
                }
                (_, [b'\\', ..]) => {
                    value.push(b'\\');
                    1
                }
                _ => {
                    self.position += plain.len() + 1;
                    return Ok(value);
                }
            };
            self.position += plain.len() + length;
        }
    }
}
