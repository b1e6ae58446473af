use super::callees::CallEffects;
use super::flow::FlowGraph;
use crate::program::tests::Sample;

fn graph(code: &str) -> FlowGraph {
    let sample = Sample::new(&[("f", code)], "");
    FlowGraph::new(&sample.cfg(0).unwrap(), &CallEffects::find(sample.program, &sample.pins), &Default::default())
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
        let (mut unknown, nodes) =
            (graph.stored_arcs(), graph.arcs.iter().filter_map(|arc| arc.from).max().unwrap().index() + 2);
        assert!(unknown[0].is_counted);
        unknown.retain(|arc| !arc.is_counted);
        assert_eq!(unknown.len(), nodes - 1);
        // Flow is conserved, so a node's last unknown arc follows from its others.
        let degree = |arcs: &[_], node| {
            arcs.iter().filter(|&&crate::profile::counters::Arc { from, to, .. }| from == node || to == node).count()
        };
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
