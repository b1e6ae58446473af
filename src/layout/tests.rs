use std::iter::repeat;

use fastrand::Rng;

use super::model::{Nodes, hot_edges};
use super::*;

fn nodes(sizes_and_counts: &[(u32, u64)]) -> Vec<SizedNode> {
    sizes_and_counts.iter().map(|&(size, count)| SizedNode { size, count }).collect()
}

fn edge(from: usize, to: usize, count: u64) -> Edge {
    Edge { from: from.into(), to: to.into(), count }
}

fn order(blocks: usize, edges: &[(usize, usize, u64)]) -> Vec<usize> {
    let edges: Vec<Edge> = edges.iter().map(|&(from, to, count)| edge(from, to, count)).collect();
    checked_order(&vec![SizedNode { size: 16, count: 0 }; blocks], &edges)
}

fn function_order(nodes: &[SizedNode], edges: &[Edge], offsets: impl IntoIterator<Item = u32>) -> Vec<usize> {
    let calls = edges.iter().zip(offsets).map(|(&Edge { from, to, count }, offset)| Call { from, to, offset, count });
    permutation(order_functions(Nodes::new(nodes), &calls.collect::<Vec<_>>()), nodes)
}

/// The worth of `order`. Higher is better.
fn score(nodes: &[SizedNode], edges: &[Edge], order: &[usize]) -> f64 {
    let start =
        |block: NodeIndex| order.iter().take_while(|&&id| id != block).map(|&id| nodes[id].bytes()).sum::<i64>();
    let distance = |from, to| start(to) - start(from) - Nodes::new(nodes)[from].bytes();
    hot_edges(nodes.len(), edges).iter().map(|edge| Weights::default().worth(edge, distance(edge.from, edge.to))).sum()
}

fn permutation(order: Vec<NodeIndex>, nodes: &[SizedNode]) -> Vec<usize> {
    let mut sorted = order.clone();
    sorted.sort_unstable();
    assert!(sorted.into_iter().eq(0..nodes.len()), "not a permutation of {}", nodes.len());
    order.into_iter().map(NodeIndex::index).collect()
}

/// Lays the graph out both ways, checks what must hold of any result, and returns the block order.
fn checked_order(nodes: &[SizedNode], edges: &[Edge]) -> Vec<usize> {
    function_order(nodes, edges, repeat(4));
    let order = permutation(order_blocks(Nodes::new(nodes), edges, &Weights::default()), nodes);
    assert!(order.first().is_none_or(|&first| first == 0));
    order
}

/// A control-flow graph with the counts of some random walks through it.
fn walked_graph(rng: &mut Rng, blocks: usize) -> (Vec<SizedNode>, Vec<Edge>) {
    let mut nodes: Vec<SizedNode> = (0..blocks).map(|_| SizedNode { size: rng.u32(2..60), count: 0 }).collect();
    let targets = |from| [from + 1, rng.usize(1..blocks)].map(|to| edge(from, to, 0));
    let mut edges: Vec<Edge> = (0..blocks - 1).flat_map(targets).collect();
    let bias: Vec<f32> = (0..blocks).map(|_| 0.1 + 0.8 * rng.f32()).collect();
    for _ in 0..100 {
        let mut at = 0;
        while let Some(edge) = edges.get_mut(2 * at + usize::from(rng.f32() < bias[at])) {
            nodes[at].count += 1;
            edge.count += 1;
            at = edge.to.index();
        }
    }
    (nodes, edges)
}

fn best_score(order: &mut [usize], fixed: usize, score: &impl Fn(&[usize]) -> f64) -> f64 {
    if fixed == order.len() {
        return score(order);
    }
    (fixed..order.len()).fold(0.0, |best, pick| {
        order.swap(fixed, pick);
        let found = best_score(order, fixed + 1, score);
        order.swap(fixed, pick);
        found.max(best)
    })
}

#[test]
fn the_score_follows_the_model() {
    let nodes = nodes(&[(10, 0), (512, 0), (64, 0)]);
    let edges = [(0, 1, 100), (0, 2, 10), (1, 2, 100), (2, 2, 7)].map(|(from, to, count)| edge(from, to, count));
    let score = |order| score(&nodes, &edges, order);
    assert!((score(&[0, 1, 2]) - (100.0 + 0.5 + 105.0)).abs() < 1e-9);
    assert!((score(&[0, 2, 1]) - (9.375 + 10.0 + 1.0)).abs() < 1e-9);
}

#[test]
fn the_likely_arm_falls_through() {
    assert_eq!(order(4, &[(0, 1, 1), (0, 2, 99), (1, 3, 1), (2, 3, 99)]), [0, 2, 3, 1]);
}

#[test]
fn an_arm_goes_into_the_chain_that_skips_it() {
    assert_eq!(order(3, &[(0, 1, 55), (0, 2, 45), (2, 1, 45)]), [0, 2, 1]);
}

#[test]
fn a_loop_is_rotated_so_that_its_exit_falls_through() {
    let edges = [(0, 1, 2), (0, 4, 50), (1, 2, 100), (2, 3, 90), (2, 5, 10), (3, 1, 98), (4, 3, 8), (4, 6, 42)];
    let order = order(7, &edges);
    assert!(order.windows(4).any(|run| run == [3, 1, 2, 5]), "{order:?}");
}

#[test]
fn cold_blocks_come_last_in_their_own_order() {
    assert_eq!(order(6, &[(0, 1, 0), (1, 2, 0), (2, 5, 0), (0, 4, 5), (3, 5, 0), (4, 5, 5)]), [0, 4, 5, 1, 2, 3]);
}

#[test]
fn tiny_graphs_get_nearly_the_best_order() {
    let mut rng = Rng::with_seed(1);
    let shares: Vec<f64> = (0..300)
        .map(|round| {
            let (nodes, edges) = walked_graph(&mut rng, 3 + round % 5);
            let score = |order: &[usize]| score(&nodes, &edges, order);
            let mut order = checked_order(&nodes, &edges);
            score(&order) / best_score(&mut order, 1, &score)
        })
        .collect();
    let mean = shares.iter().sum::<f64>() / shares.len() as f64;
    let worst = shares.iter().copied().fold(1.0, f64::min);
    assert!(mean > 0.995 && worst > 0.85, "mean {mean}, worst {worst}");
}

#[test]
fn any_graph_gives_the_same_permutation_each_time() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let blocks = rng.usize(0..60);
        let count = |rng: &mut Rng| [0, 1, rng.u64(..100), rng.u64(..), u64::MAX][rng.usize(..5)];
        let size = |rng: &mut Rng| [0, rng.u32(..50), rng.u32(..50), u32::MAX][rng.usize(..4)];
        let nodes: Vec<SizedNode> =
            (0..blocks).map(|_| SizedNode { size: size(&mut rng), count: count(&mut rng) }).collect();
        let edges = 0..rng.usize(0..=4 * blocks);
        let edges: Vec<Edge> = edges.map(|_| edge(rng.usize(..blocks), rng.usize(..blocks), count(&mut rng))).collect();
        assert_eq!(checked_order(&nodes, &edges), checked_order(&nodes, &edges));
    }
}

#[test]
fn a_huge_function_falls_through_along_its_hot_path() {
    let blocks = 100_000;
    let hot = (0..blocks - 2).step_by(2).map(|from| edge(from, from + 2, 90));
    let detours = (0..blocks - 2).map(|from| edge(from, from + 1, 10));
    let edges: Vec<Edge> = hot.chain(detours).collect();
    let order = checked_order(&vec![SizedNode { size: 8, count: 0 }; blocks], &edges);
    let hot_fall_throughs = order.windows(2).filter(|pair| pair[0] % 2 == 0 && pair[1] == pair[0] + 2).count();
    assert!(hot_fall_throughs > 49_500, "{hot_fall_throughs}");
}

#[test]
fn the_hottest_of_thousands_of_cases_sits_next_to_the_dispatch() {
    let cases = 5_000;
    let round_trip = |case| [(1, case), (case, 1)].map(|(from, to)| edge(from, to, case as u64));
    let edges: Vec<Edge> = (2..=cases).flat_map(round_trip).collect();
    let order = checked_order(&vec![SizedNode { size: 12, count: 0 }; cases + 1], &edges);
    assert!(order.windows(3).any(|run| run[1] == 1 && run[0].min(run[2]) > cases / 2));
}

#[test]
fn callees_sit_next_to_their_call_sites_and_cold_functions_come_last() {
    let nodes = nodes(&[(100, 0), (100, 0), (4000, 1000), (100, 0), (100, 0), (100, 1)]);
    assert_eq!(function_order(&nodes, &[edge(2, 1, 1000), edge(2, 4, 1000)], [3990, 10]), [4, 2, 1, 5, 0, 3]);
}

#[test]
fn functions_that_call_each_other_stay_together() {
    let mut rng = Rng::with_seed(3);
    let (groups, functions) = (20, 200);
    let nodes: Vec<SizedNode> = (0..functions).map(|_| SizedNode { size: rng.u32(50..150), count: 1000 }).collect();
    let edges: Vec<Edge> = (groups..functions).map(|to| edge(to % groups, to, 1000)).collect();
    let order = function_order(&nodes, &edges, repeat(4));
    let borders = order.windows(2).filter(|pair| pair[0] % groups != pair[1] % groups).count();
    assert_eq!(borders, groups - 1);
}
