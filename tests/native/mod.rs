//! The native profile format as `docs/profile-format.md` specifies it, to and from JSON, with no help from relayout.

#![allow(dead_code)]

pub mod perf;

use gimli::{EndianSlice, LittleEndian, Reader};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

const HEADER: &[u8] = b"\x89RLYPROF\x01\0\0\0";

/// `n` is a number, `8` a fixed one, `s` a string and `b` a body. `[]` is a list, and `<>` has its length in bytes
/// before it. Several fields make an array, and one stands alone.
const PARTS: [(&str, &str); 7] = [
    ("graphs", "[<ssnnnnn[nn8n][nnn][nnnn]>]"),
    ("fdata", "[nn[s][s[nnnnn][nn][nnnn]]]"),
    ("yaml", "[nnn[s][snnnn[nnnnn][nnnn][nnnnnn]]]"),
    ("recordings", "[s[n]n[nn][nnn][nnn]]"),
    ("propeller", "[[s]s[nn][nnn][nnnnn][[[nn]][[n]][nnn]n]]"),
    ("source", "[ssnb]"),
    ("inputs", "nnnn"),
];
const BODY: &str = "n[nnn][nnsn][nnsb]";

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// An object with a member for each part.
pub fn decode(file: &[u8]) -> Value {
    assert!(file.starts_with(HEADER));
    let content = zstd::decode_all(&file[28..]).unwrap();
    let mut input = Bytes::new(&content, LittleEndian);
    let parts = PARTS.iter().map(|&(name, schema)| (name, read(schema, &mut input))).collect();
    assert!(input.is_empty());
    parts
}

/// Parts that are left out are empty.
pub fn encode(parts: Value) -> Vec<u8> {
    let mut content = Vec::new();
    for (name, schema) in PARTS {
        let empty = if name == "inputs" { json!([0, 0, 0, 0]) } else { json!([]) };
        write(schema, parts.get(name).unwrap_or(&empty), &mut content);
    }
    let checked = [&content.len().to_le_bytes(), &zstd::encode_all(&content[..], 1).unwrap()[..]].concat();
    [HEADER, &xxh3_64(&checked).to_le_bytes(), &checked].concat()
}

/// The kind of each field, and what its brackets hold.
fn fields(schema: &str) -> Vec<(u8, &str)> {
    let (mut fields, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, byte) in schema.bytes().enumerate() {
        depth += i32::from(b"[<".contains(&byte)) - i32::from(b"]>".contains(&byte));
        if depth == 0 {
            fields.push((schema.as_bytes()[start], schema.get(start + 1..at).unwrap_or_default()));
            start = at + 1;
        }
    }
    fields
}

fn read(schema: &str, input: &mut Bytes) -> Value {
    let field = |(kind, inner)| match kind {
        b'8' => input.read_u64().unwrap().into(),
        b'b' => read(BODY, input),
        _ => match (kind, input.read_uleb128().unwrap()) {
            (b's', len) => input.split(len as usize).unwrap().to_string_lossy().into(),
            (b'<', len) => read(inner, &mut input.split(len as usize).unwrap()),
            (b'[', len) => (0..len).map(|_| read(inner, input)).collect(),
            (_, number) => number.into(),
        },
    };
    let mut values: Vec<Value> = fields(schema).into_iter().map(field).collect();
    if values.len() == 1 { values.remove(0) } else { values.into() }
}

fn write(schema: &str, value: &Value, out: &mut Vec<u8>) {
    let fields = fields(schema);
    for (index, &(kind, inner)) in fields.iter().enumerate() {
        let (value, mut bytes) = (if fields.len() == 1 { value } else { &value[index] }, Vec::new());
        match kind {
            b'8' => bytes.extend(value.as_u64().unwrap().to_le_bytes()),
            b's' => bytes.extend(value.as_str().unwrap().bytes()),
            b'b' => write(BODY, value, &mut bytes),
            b'<' => write(inner, value, &mut bytes),
            b'[' => value.as_array().unwrap().iter().for_each(|item| write(inner, item, &mut bytes)),
            _ => {}
        }
        let number = match kind {
            b'n' => value.as_u64(),
            b's' | b'<' => Some(bytes.len() as u64),
            b'[' => value.as_array().map(|items| items.len() as u64),
            _ => None,
        };
        number.inspect(|&number| out.extend(gimli::leb128::write::Leb128::unsigned(number).bytes()));
        out.extend(bytes);
    }
}

/// A function's graph, with its differences added up.
#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub hash: u64,
    pub address: u64,
    pub entries: u64,
    pub blocks: Vec<Block>,
    /// From, to and count.
    pub edges: Vec<(usize, usize, u64)>,
    /// Block, offset, callee and count.
    pub calls: Vec<(usize, u64, usize, u64)>,
}

#[derive(Debug, PartialEq)]
pub struct Block {
    pub offset: u64,
    pub instructions: u64,
    pub hash: u64,
    pub count: u64,
}

pub fn graphs(file: &[u8]) -> Vec<Function> {
    type Stored =
        (String, String, u64, u64, u64, u64, u64, Vec<[u64; 4]>, Vec<[u64; 3]>, Vec<(usize, u64, usize, u64)>);
    let plus = |base: u64, difference: u64| base.wrapping_add((difference >> 1) ^ (difference & 1).wrapping_neg());
    let function = |(name, _, hash, address, _, _, entries, blocks, edges, calls): Stored| {
        let blocks = blocks.into_iter().scan(0, |offset, [step, instructions, hash, count]| {
            *offset = plus(*offset, step);
            Some(Block { offset: *offset, instructions, hash, count })
        });
        let edges = edges.into_iter().scan(0, |from, [step, to, count]| {
            *from = plus(*from, step);
            Some((*from as usize, plus(*from, to) as usize, count))
        });
        Function { name, hash, address, entries, blocks: blocks.collect(), edges: edges.collect(), calls }
    };
    serde_json::from_value::<Vec<Stored>>(decode(file)["graphs"].take()).unwrap().into_iter().map(function).collect()
}
