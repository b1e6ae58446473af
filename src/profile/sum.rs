//! The arithmetic of profiles: adding and weighting.
//!
//! Every part of a profile is a set of counts under keys. Adding two profiles is joining their lists and then
//! *tidying*: sorting by key and folding equal keys. A tidy profile has one spelling, and saturating sums commute and
//! associate, so neither the order nor the grouping of a merge can show in its result.
//!
//! A key holds everything that gives the counts their meaning. Two builds of a function differ in hash, so they stay
//! two records, and each is matched to the code on its own.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use rayon::prelude::*;

use super::*;

impl Profile {
    /// Takes in another profile's records. The result is valid, but only [`Profile::tidy`] sums them.
    pub fn append(&mut self, other: Profile) {
        append_table(&mut self.functions, other.functions);
        self.offsets.extend(other.offsets);
        self.bolt.extend(other.bolt);
        self.recordings.extend(other.recordings);
        self.propeller.extend(other.propeller);
        self.source.extend(other.source);
        for (sum, other) in
            [(&mut self.exact_emphasis, other.exact_emphasis), (&mut self.sampled_emphasis, other.sampled_emphasis)]
        {
            add(&mut sum.inputs, other.inputs);
            add(&mut sum.weight, other.weight);
        }
    }

    /// Sorts every list and sums the records that have the same key.
    pub fn tidy(&mut self) {
        tidy_table(&mut self.functions);
        tidy_table(&mut self.offsets);
        tidy_table(&mut self.bolt);
        tidy_table(&mut self.recordings);
        tidy_table(&mut self.propeller);
        tidy_table(&mut self.source);
    }

    /// Multiplies every count, as if the profile had been given `weight` times.
    pub fn multiply(&mut self, weight: u64) {
        if weight == 1 {
            return;
        }
        let times = &|count: &mut u64| *count = count.saturating_mul(weight);
        self.functions.iter_mut().for_each(|record| record.each_count(times));
        self.offsets.iter_mut().for_each(|record| record.each_count(times));
        self.bolt.iter_mut().for_each(|record| record.each_count(times));
        self.recordings.iter_mut().for_each(|record| record.each_count(times));
        self.propeller.iter_mut().for_each(|record| record.each_count(times));
        self.source.iter_mut().for_each(|record| record.each_count(times));
        times(&mut self.exact_emphasis.weight);
        times(&mut self.sampled_emphasis.weight);
    }

    /// Roughly how many counts there are.
    pub(super) fn volume(&self) -> usize {
        volume(&self.functions)
            + volume(&self.offsets)
            + volume(&self.bolt)
            + volume(&self.recordings)
            + volume(&self.propeller)
            + volume(&self.source)
    }
}

/// An entry of a table, which may refer to other entries by index.
pub(super) trait Record: Send + Sync + Default {
    fn compare_keys(&self, other: &Self) -> Ordering;
    /// Takes in the counts of a record with the same key.
    fn absorb(&mut self, other: Self);
    fn each_count(&mut self, visit: &impl Fn(&mut u64));
    fn volume(&self) -> usize;
    fn tidy(&mut self) {}
    fn each_reference(&mut self, _visit: &impl Fn(&mut u32)) {}
}

fn volume(table: &[impl Record]) -> usize {
    table.iter().map(|record| 1 + record.volume()).sum()
}

fn append_table<R: Record>(table: &mut Vec<R>, mut more: Vec<R>) {
    let shift = table.len() as u32;
    if shift > 0 {
        more.iter_mut().for_each(|record| record.each_reference(&|index| *index = index.saturating_add(shift)));
    }
    table.extend(more);
}

pub(super) fn tidy_table<R: Record>(table: &mut Vec<R>) {
    let mut order: Vec<usize> = (0..table.len()).collect();
    // A stable sort finds the runs that tidy inputs leave, and merges them in linear time.
    order.sort_by(|&a, &b| table[a].compare_keys(&table[b]));
    let mut new_index = vec![0; table.len()];
    let mut folded: Vec<R> = Vec::new();
    for index in order {
        let record = std::mem::take(&mut table[index]);
        match folded.last_mut() {
            Some(last) if last.compare_keys(&record).is_eq() => last.absorb(record),
            _ => folded.push(record),
        }
        new_index[index] = folded.len() as u32 - 1;
    }
    folded.par_iter_mut().for_each(|record| {
        record.each_reference(&|index| *index = new_index.get(*index as usize).copied().unwrap_or(UNKNOWN_FUNCTION));
        record.tidy();
    });
    *table = folded;
}

/// Sorts a list by `key` and folds the items that share one.
pub fn fold_by_key<T, K: Ord>(list: &mut Vec<T>, key: impl Fn(&T) -> K, fold: impl Fn(&mut T, &T)) {
    list.sort_by_key(&key);
    list.dedup_by(|item, sum| {
        let same = key(item) == key(sum);
        if same {
            fold(sum, item);
        }
        same
    });
}

fn add_counts<K: Ord>(sums: &mut BTreeMap<K, u64>, counts: BTreeMap<K, u64>) {
    for (key, count) in counts {
        add(sums.entry(key).or_default(), count);
    }
}

fn tidy_samples(samples: &mut Vec<Sample>) {
    fold_by_key(samples, |sample| sample.at, |sum, sample| add(&mut sum.count, sample.count));
}

fn tidy_events(events: &mut Vec<String>) {
    events.sort();
    events.dedup();
}

impl Record for FunctionProfile {
    fn compare_keys(&self, other: &Self) -> Ordering {
        let shape = |block: &BlockProfile| (block.offset, block.instructions, block.hash);
        let key = |function: &Self| (function.build, function.sampled, function.identity.address);
        (key(self).cmp(&key(other)))
            .then_with(|| self.identity.cmp(&other.identity))
            .then_with(|| self.blocks.iter().map(shape).cmp(other.blocks.iter().map(shape)))
    }

    fn absorb(&mut self, other: Self) {
        add(&mut self.entries, other.entries);
        self.blocks.iter_mut().zip(other.blocks).for_each(|(sum, block)| add(&mut sum.count, block.count));
        self.edges.extend(other.edges);
        self.calls.extend(other.calls);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        visit(&mut self.entries);
        self.blocks.iter_mut().for_each(|block| visit(&mut block.count));
        self.edges.iter_mut().for_each(|edge| visit(&mut edge.count));
        self.calls.iter_mut().for_each(|call| visit(&mut call.count));
    }

    fn volume(&self) -> usize {
        self.blocks.len() + self.edges.len() + self.calls.len()
    }

    fn tidy(&mut self) {
        fold_by_key(&mut self.edges, |edge| (edge.from, edge.to), |sum, edge| add(&mut sum.count, edge.count));
        let site = |call: &CallProfile| (call.block, call.offset, call.callee);
        fold_by_key(&mut self.calls, site, |sum, call| add(&mut sum.count, call.count));
    }

    fn each_reference(&mut self, visit: &impl Fn(&mut u32)) {
        self.calls.iter_mut().for_each(|call| visit(&mut call.callee));
    }
}

impl Record for OffsetProfile {
    fn compare_keys(&self, other: &Self) -> Ordering {
        (self.collection, self.translated).cmp(&(other.collection, other.translated))
    }

    fn absorb(&mut self, other: Self) {
        self.events.extend(other.events);
        append_table(&mut self.symbols, other.symbols);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        self.symbols.iter_mut().for_each(|symbol| symbol.each_count(visit));
    }

    fn volume(&self) -> usize {
        volume(&self.symbols)
    }

    fn tidy(&mut self) {
        tidy_events(&mut self.events);
        tidy_table(&mut self.symbols);
    }
}

impl Record for SymbolProfile {
    fn compare_keys(&self, other: &Self) -> Ordering {
        self.name.cmp(&other.name)
    }

    fn absorb(&mut self, other: Self) {
        self.branches.extend(other.branches);
        self.samples.extend(other.samples);
        self.loads.extend(other.loads);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        self.branches.iter_mut().flat_map(|branch| [&mut branch.count, &mut branch.mispredicted]).for_each(visit);
        self.samples.iter_mut().for_each(|sample| visit(&mut sample.count));
        self.loads.iter_mut().for_each(|load| visit(&mut load.count));
    }

    fn volume(&self) -> usize {
        self.branches.len() + self.samples.len() + self.loads.len()
    }

    fn tidy(&mut self) {
        let ends = |branch: &OffsetBranch| (branch.from, branch.symbol, branch.to);
        fold_by_key(&mut self.branches, ends, |sum, branch| {
            add(&mut sum.count, branch.count);
            add(&mut sum.mispredicted, branch.mispredicted);
        });
        tidy_samples(&mut self.samples);
        let access = |load: &Load| (load.at, load.symbol, load.offset);
        fold_by_key(&mut self.loads, access, |sum, load| add(&mut sum.count, load.count));
    }

    fn each_reference(&mut self, visit: &impl Fn(&mut u32)) {
        self.branches.iter_mut().for_each(|branch| visit(&mut branch.symbol));
        self.loads.iter_mut().for_each(|load| visit(&mut load.symbol));
    }
}

impl Record for BoltProfile {
    fn compare_keys(&self, other: &Self) -> Ordering {
        (self.collection, self.depth_first, self.xxh3).cmp(&(other.collection, other.depth_first, other.xxh3))
    }

    fn absorb(&mut self, other: Self) {
        self.events.extend(other.events);
        append_table(&mut self.functions, other.functions);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        self.functions.iter_mut().for_each(|function| function.each_count(visit));
    }

    fn volume(&self) -> usize {
        volume(&self.functions)
    }

    fn tidy(&mut self) {
        tidy_events(&mut self.events);
        tidy_table(&mut self.functions);
    }
}

impl Record for BoltFunction {
    fn compare_keys(&self, other: &Self) -> Ordering {
        (&self.name, self.hash, self.block_count).cmp(&(&other.name, other.hash, other.block_count))
    }

    fn absorb(&mut self, other: Self) {
        add(&mut self.entries, other.entries);
        add(&mut self.external_entries, other.external_entries);
        self.blocks.extend(other.blocks);
        self.edges.extend(other.edges);
        self.calls.extend(other.calls);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        [&mut self.entries, &mut self.external_entries].into_iter().for_each(visit);
        self.blocks.iter_mut().flat_map(|block| [&mut block.entries, &mut block.samples]).for_each(visit);
        self.edges.iter_mut().flat_map(|edge| [&mut edge.count, &mut edge.mispredicted]).for_each(visit);
        self.calls.iter_mut().flat_map(|call| [&mut call.count, &mut call.mispredicted]).for_each(visit);
    }

    fn volume(&self) -> usize {
        self.blocks.len() + self.edges.len() + self.calls.len()
    }

    fn tidy(&mut self) {
        let id = |block: &BoltBlock| block.id;
        fold_by_key(&mut self.blocks, id, |sum, block| {
            // BOLT's block hashes change when data moves. Any choice will do that is blind to order.
            (sum.hash, sum.instructions) = (sum.hash, sum.instructions).max((block.hash, block.instructions));
            add(&mut sum.entries, block.entries);
            add(&mut sum.samples, block.samples);
        });
        let ends = |edge: &BoltEdge| (edge.from, edge.to);
        fold_by_key(&mut self.edges, ends, |sum, edge| {
            add(&mut sum.count, edge.count);
            add(&mut sum.mispredicted, edge.mispredicted);
        });
        let site = |call: &BoltCall| (call.block, call.offset, call.callee, call.entry);
        fold_by_key(&mut self.calls, site, |sum, call| {
            add(&mut sum.count, call.count);
            add(&mut sum.mispredicted, call.mispredicted);
        });
    }

    fn each_reference(&mut self, visit: &impl Fn(&mut u32)) {
        self.calls.iter_mut().for_each(|call| visit(&mut call.callee));
    }
}

impl Record for Recording {
    fn compare_keys(&self, other: &Self) -> Ordering {
        (&self.build_id, &self.path, self.file_offsets).cmp(&(&other.build_id, &other.path, other.file_offsets))
    }

    fn absorb(&mut self, other: Self) {
        self.samples.extend(other.samples);
        self.branches.extend(other.branches);
        self.runs.extend(other.runs);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        self.samples.iter_mut().for_each(|sample| visit(&mut sample.count));
        self.branches.iter_mut().chain(&mut self.runs).for_each(|span| visit(&mut span.count));
    }

    fn volume(&self) -> usize {
        self.samples.len() + self.branches.len() + self.runs.len()
    }

    fn tidy(&mut self) {
        tidy_samples(&mut self.samples);
        for spans in [&mut self.branches, &mut self.runs] {
            fold_by_key(spans, |span| (span.from, span.to), |sum, span| add(&mut sum.count, span.count));
        }
    }
}

impl Record for PropellerFunction {
    fn compare_keys(&self, other: &Self) -> Ordering {
        // Of a block's hash only the opcode and neighbour parts are the same in two builds of the same code.
        let stable = |(&id, &hash): (&u32, &u64)| (id, hash & 0xffff_0000_ffff_0000);
        ((&self.names, &self.module).cmp(&(&other.names, &other.module)))
            .then_with(|| self.hashes.iter().map(stable).cmp(other.hashes.iter().map(stable)))
    }

    fn absorb(&mut self, other: Self) {
        self.hashes = std::mem::take(&mut self.hashes).max(other.hashes);
        add_counts(&mut self.blocks, other.blocks);
        add_counts(&mut self.edges, other.edges);
        add_counts(&mut self.plans, other.plans);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        self.blocks.values_mut().chain(self.edges.values_mut()).chain(self.plans.values_mut()).for_each(visit);
    }

    fn volume(&self) -> usize {
        self.hashes.len() + self.blocks.len() + self.edges.len() + self.plans.len()
    }
}

impl Record for SourceFunction {
    fn compare_keys(&self, other: &Self) -> Ordering {
        (&self.name, &self.file).cmp(&(&other.name, &other.file))
    }

    fn absorb(&mut self, other: Self) {
        add(&mut self.entries, other.entries);
        self.body.absorb(other.body);
    }

    fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        visit(&mut self.entries);
        self.body.each_count(visit);
    }

    fn volume(&self) -> usize {
        self.body.volume()
    }
}

impl SourceBody {
    /// Adds totals, positions and call targets, and does the same for every inlined call site.
    pub fn absorb(&mut self, other: SourceBody) {
        add(&mut self.total, other.total);
        add_counts(&mut self.counts, other.counts);
        add_counts(&mut self.targets, other.targets);
        for (site, body) in other.inlined {
            self.inlined.entry(site).or_default().absorb(body);
        }
    }

    pub fn each_count(&mut self, visit: &impl Fn(&mut u64)) {
        visit(&mut self.total);
        self.counts.values_mut().chain(self.targets.values_mut()).for_each(visit);
        self.inlined.values_mut().for_each(|body| body.each_count(visit));
    }

    fn volume(&self) -> usize {
        self.counts.len() + self.targets.len() + self.inlined.values().map(|body| 1 + body.volume()).sum::<usize>()
    }
}
