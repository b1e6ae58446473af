use super::callees::Callees;
use super::flow::FlowGraph;
use crate::profile::counters::{Arc, FunctionMap};
use crate::program::tests::Sample;

fn graph(code: &str) -> FlowGraph {
    let sample = Sample::new(&[("f", code)], "");
    FlowGraph::new(&sample.cfg(0).unwrap(), &Callees::find(sample.program, &sample.pins), &Default::default())
}

#[test]
fn the_counters_determine_all_arcs_and_none_is_spare() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let block = |id| {
            format!(
                ".L{id}: cmp %eax,%ebx; jz .L{}; {}\n",
                random.u8(..12),
                ["", "ret", "call *%rax"][random.usize(..3)]
            )
        };
        let graph = graph(&((0..12).map(block).collect::<String>() + "ret"));
        let blocks = graph.arcs.iter().filter_map(|arc| arc.from).max().unwrap().index() + 1;
        let map = FunctionMap {
            blocks: vec![Default::default(); blocks].into(),
            arcs: graph.stored_arcs(),
            branches: graph.branches.iter().map(|branch| branch.block).collect(),
            ..FunctionMap::default()
        };
        let (mut unknown, nodes) = (map.arcs_by_way_of_branches(), blocks + 1 + map.branches.len());
        assert!(unknown[0].is_counted);
        unknown.retain(|arc| !arc.is_counted);
        assert_eq!(unknown.len(), nodes - 1);
        // Flow is conserved, so a node's last unknown arc follows from its others.
        let degree = |arcs: &[_], node| arcs.iter().filter(|&&Arc { from, to, .. }| from == node || to == node).count();
        while let Some(solved) =
            unknown.iter().position(|arc| degree(&unknown, arc.from).min(degree(&unknown, arc.to)) == 1)
        {
            unknown.swap_remove(solved);
        }
        assert!(unknown.is_empty());
    }
}

#[test]
fn no_counter_goes_where_the_flags_are_live_if_another_place_will_do() {
    let graph = graph("cmp %eax,%ebx; jz 1f; inc %rcx; cmp %eax,%ecx; ret; 1: seta %al; ret");
    assert!(graph.arcs.iter().all(|arc| arc.counter.is_none() || arc.to.is_none_or(|to| to.index() != 2)));
}

#[test]
fn a_loop_of_one_block_is_counted_in_line() {
    let graph = graph("xor %eax,%eax; 1: add %ecx,%eax; dec %ecx; jnz 1b; ret");
    assert!(graph.arcs.iter().all(|arc| arc.counter.is_none() || arc.from != arc.to));
    assert_eq!(graph.branches.iter().map(|branch| branch.block.index()).collect::<Vec<_>>(), [1]);
}
