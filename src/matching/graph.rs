//! A function's blocks and edges in flat arrays, whether they come from a binary or from a profile.

use std::ops::Range;

/// A list of numbers for each of some owners.
#[derive(Clone, Debug, Default)]
pub struct Lists {
    starts: Vec<u32>,
    items: Vec<u32>,
}

impl Lists {
    /// From pairs of owner and item. Each list keeps the order of its pairs.
    pub fn new(owners: usize, pairs: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let mut starts = vec![0u32; owners + 2];
        pairs.clone().for_each(|(owner, _)| starts[owner as usize + 2] += 1);
        (2..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut items = vec![0; starts[owners + 1] as usize];
        for (owner, item) in pairs {
            let next = &mut starts[owner as usize + 1];
            items[*next as usize] = item;
            *next += 1;
        }
        starts.pop();
        Lists { starts, items }
    }

    fn span(&self, owner: u32) -> Range<usize> {
        self.starts[owner as usize] as usize..self.starts[owner as usize + 1] as usize
    }

    pub fn of(&self, owner: u32) -> &[u32] {
        &self.items[self.span(owner)]
    }
}

#[derive(Clone, Debug)]
pub struct Graph {
    successors: Lists,
    predecessors: Lists,
}

impl Graph {
    /// Edges are numbered in the order of their sources, and otherwise as given.
    pub fn new(blocks: usize, edges: impl Iterator<Item = (u32, u32)> + Clone) -> Self {
        let predecessors = Lists::new(blocks, edges.clone().map(|(from, to)| (to, from)));
        Graph { successors: Lists::new(blocks, edges), predecessors }
    }

    pub fn len(&self) -> usize {
        self.successors.starts.len() - 1
    }

    pub fn blocks(&self) -> Range<u32> {
        0..self.len() as u32
    }

    pub fn edge_count(&self) -> usize {
        self.successors.items.len()
    }

    pub fn successors(&self, block: u32) -> &[u32] {
        self.successors.of(block)
    }

    pub fn predecessors(&self, block: u32) -> &[u32] {
        self.predecessors.of(block)
    }

    /// The numbers of the edges that leave a block, in the order of its successors.
    pub fn edges_from(&self, block: u32) -> Range<usize> {
        self.successors.span(block)
    }

    pub fn target(&self, edge: usize) -> u32 {
        self.successors.items[edge]
    }

    /// Every block, each before its successors except along back edges, with what the entry cannot reach last.
    pub fn forward_order(&self) -> Vec<u32> {
        let mut order = Vec::with_capacity(self.len());
        let mut is_seen = vec![false; self.len()];
        let mut stack = Vec::new();
        for root in self.blocks() {
            if std::mem::replace(&mut is_seen[root as usize], true) {
                continue;
            }
            let first = order.len();
            stack.push((root, self.successors(root).iter()));
            while let Some((block, successors)) = stack.last_mut() {
                match successors.find(|&&next| !std::mem::replace(&mut is_seen[next as usize], true)) {
                    Some(&next) => stack.push((next, self.successors(next).iter())),
                    None => {
                        order.push(*block);
                        stack.pop();
                    }
                }
            }
            order[first..].reverse();
        }
        order
    }
}
