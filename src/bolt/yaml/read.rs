//! Reading BOLT's YAML.

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use super::syntax::Parser;
use super::write::SAMPLED_ORIGIN;
use crate::bolt::model::{BoltCounts, Collection, YamlBlock, YamlCall, YamlEdge, YamlFunction, YamlProfile};
use crate::bolt::sampling::is_unbalanced;
use crate::profile::{Profile, add, text, wire};

pub fn recognises(data: &[u8]) -> bool {
    [&b"---"[..], b"%YAML", b"header:", b"functions:"].iter().any(|start| text::first_line(data).starts_with(start))
}

pub fn parse(data: &[u8]) -> Result<Profile<BoltCounts>> {
    let mut parser = Parser::new(data);
    let part = document(&mut parser).with_context(|| format!("line {}", parser.line_number()))?;
    let yaml = if part.functions.is_empty() { Vec::new() } else { vec![part] };
    Ok(Profile { extension: BoltCounts { yaml, fdata: Vec::new() }, ..Profile::default() })
}

fn document(parser: &mut Parser) -> Result<YamlProfile> {
    let mut profile = YamlProfile { depth_first: true, ..YamlProfile::default() };
    let mut indices = FxHashMap::default();
    let mut has_header = false;
    parser.mapping(|parser, key| match key {
        b"header" => {
            has_header = true;
            header(parser, &mut profile)
        }
        b"functions" => parser.sequence(|parser| {
            let (id, function) = function(parser)?;
            indices.insert(id as usize, profile.functions.push(function));
            Ok(())
        }),
        _ => parser.skip_value(),
    })?;
    parser.finish()?;
    ensure!(has_header, "this YAML has no header, so it is not a BOLT profile");

    indices.remove(&0);
    for call in profile.functions.iter_mut().flat_map(|function| &mut function.calls) {
        call.callee = call.callee.and_then(|id| indices.get(&id.index()).copied());
    }
    if profile.collection == Collection::Counters && is_sampled(&profile) {
        profile.collection = Collection::BranchStacks;
    }
    Ok(profile)
}

fn is_sampled(profile: &YamlProfile) -> bool {
    let flows = |function: &YamlFunction| {
        let mut blocks = FxHashMap::<u32, (u64, u64)>::default();
        for edge in &function.edges {
            add(&mut blocks.entry(edge.to).or_default().0, edge.count);
            add(&mut blocks.entry(edge.from).or_default().1, edge.count);
        }
        // Calls enter the first block.
        blocks.remove(&0);
        blocks.into_values()
    };
    !profile.events.is_empty()
        || profile.functions.iter().flat_map(|function| &function.edges).any(|edge| edge.mispredicted > 0)
        || is_unbalanced(profile.functions.iter().flat_map(flows))
}

fn header(parser: &mut Parser, profile: &mut YamlProfile) -> Result<()> {
    parser.mapping(|parser, key| {
        match key {
            b"profile-version" => {
                let version: u64 = parser.number()?;
                ensure!(version == 1, "profile-version {version} is unknown; 1 can be read");
            }
            b"profile-flags" => parser.sequence(|parser| {
                if *parser.scalar()? == *b"sample" {
                    profile.collection = Collection::Samples;
                }
                Ok(())
            })?,
            b"profile-origin" => {
                if [&b"perf data aggregator"[..], SAMPLED_ORIGIN.as_bytes()].contains(&&*parser.scalar()?) {
                    profile.collection = profile.collection.max(Collection::BranchStacks);
                }
            }
            b"profile-events" => {
                let events = text::string(&parser.scalar()?);
                profile.events.extend(events.split(',').filter(|event| !event.is_empty()).map(str::to_owned));
            }
            b"dfs-order" => profile.depth_first = !parser.scalar()?.eq_ignore_ascii_case(b"false"),
            b"hash-func" => profile.xxh3 = *parser.scalar()? == *b"xxh3",
            _ => parser.skip_value()?,
        }
        Ok(())
    })
}

/// A function and its id. Its calls still name their callees by id.
fn function(parser: &mut Parser) -> Result<(u32, YamlFunction)> {
    let (mut id, mut function) = (0, YamlFunction::default());
    parser.mapping(|parser, key| {
        match key {
            b"name" => {
                let name = parser.scalar()?;
                // `(*2)` counts the function's aliases.
                function.name = text::string(&name[..memchr::memmem::find(&name, b"(*").unwrap_or(name.len())]);
            }
            b"fid" => id = parser.number()?,
            b"hash" => function.hash = parser.number()?,
            b"exec" => function.entries = parser.number()?,
            b"extern" => function.external_entries = parser.number()?,
            b"nblocks" => function.block_count = parser.number()?,
            b"blocks" => parser.sequence(|parser| block(parser, &mut function))?,
            _ => parser.skip_value()?,
        }
        Ok(())
    })?;
    ensure!(!function.name.is_empty(), "a function has no name");
    Ok((id, function))
}

fn block(parser: &mut Parser, function: &mut YamlFunction) -> Result<()> {
    let (first_edge, first_call) = (function.edges.len(), function.calls.len());
    let mut block = YamlBlock::default();
    parser.mapping(|parser, key| {
        match key {
            b"bid" => block.id = parser.number()?,
            b"insns" => block.instructions = parser.number()?,
            b"hash" => block.hash = parser.number()?,
            b"exec" => block.entries = parser.number()?,
            b"events" => block.samples = parser.number()?,
            b"succ" => parser.sequence(|parser| edge(parser).map(|edge| function.edges.push(edge)))?,
            b"calls" => parser.sequence(|parser| call(parser).map(|call| function.calls.push(call)))?,
            _ => parser.skip_value()?,
        }
        Ok(())
    })?;
    function.edges[first_edge..].iter_mut().for_each(|edge| edge.from = block.id);
    function.calls[first_call..].iter_mut().for_each(|call| call.block = block.id);
    function.blocks.push(block);
    Ok(())
}

fn edge(parser: &mut Parser) -> Result<YamlEdge> {
    let mut edge = YamlEdge::default();
    parser.mapping(|parser, key| match key {
        b"bid" => parser.number().map(|id| edge.to = id),
        b"cnt" => parser.number().map(|count| edge.count = count),
        b"mis" => parser.number().map(|count| edge.mispredicted = count),
        _ => parser.skip_value(),
    })?;
    Ok(edge)
}

fn call(parser: &mut Parser) -> Result<YamlCall> {
    let mut call = YamlCall::default();
    parser.mapping(|parser, key| match key {
        b"off" => parser.number().map(|offset| call.offset = offset),
        b"fid" => parser.number().map(|id: u32| call.callee = wire::id(id.into())),
        b"disc" => parser.number().map(|entry| call.entry = entry),
        b"cnt" => parser.number().map(|count| call.count = count),
        b"mis" => parser.number().map(|count| call.mispredicted = count),
        _ => parser.skip_value(),
    })?;
    Ok(call)
}
