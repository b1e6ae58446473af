//! Each pass, on a caller with counts that are made up.

use super::graph::{End, Graph, NodeId, To};
use super::*;
use crate::matching::CallCount;
use crate::profile::EdgeProfile;
use crate::program::BlockId;
use crate::program::tests::Sample;

/// Gives the blocks of each function these counts. An edge has that of its colder end, and the first function's
/// calls go to all others alike.
fn with_counts(
    code: &[(&str, &str, &[u64])],
    check: impl for<'a> FnOnce(&Context, &FastPaths<'a>, &'a Annotated, Graph<'a>),
) {
    let sample = Sample::new(&code.iter().map(|&(name, code, _)| (name, code)).collect::<Vec<_>>(), "");
    let annotate = |(index, &(_, _, counts)): (usize, &(_, _, &[u64]))| {
        let (cfg, blocks) = (sample.cfg(index).unwrap(), IndexVec::<BlockId, _>::from(counts.to_vec()));
        let pairs = cfg.ids().flat_map(|from| cfg.successors(from).map(move |to| (from, to)));
        let mut edges: Vec<_> =
            pairs.map(|(from, to)| EdgeProfile { from, to, count: blocks[from].min(blocks[to]) }).collect();
        edges.sort_by_key(|edge| (edge.from, edge.to));
        let (block, count) = (BlockId::ENTRY, counts[0] / code.len() as u64);
        let site = cfg.sites(block).iter().find(|site| site.flow.is_call()).map(|site| site.address);
        let calls =
            (1..code.len()).filter_map(|id| Some(CallCount { block, site: site?, callee: FunctionId::new(id), count }));
        Annotated { calls: calls.collect(), entries: counts[0], cfg, blocks, edges }
    };
    let functions: Vec<_> = code.iter().enumerate().map(annotate).collect();
    let (settings, matching) = (Settings::default(), Matching { functions, ..Matching::default() });
    let (context, functions) = (Context::new(sample.program, &sample.pins, &settings, &matching), &matching.functions);
    check(&context, &FastPaths::find(&context, functions), &functions[0], Graph::new(sample.program, &functions[0]));
}

fn count_ends(graph: &Graph, is_wanted: impl Fn(&End) -> bool) -> usize {
    graph.nodes.iter().filter(|node| is_wanted(&node.end)).count()
}

const WITH_FRAME: &str = "push %rbx; pop %rbx; ret";

#[test]
fn promotion_tests_for_usual_targets_and_sharing_leaves_one_call() {
    for (runs, guards) in [(9000, 2), (30, 0)] {
        with_counts(
            &[("f", "call *%rax; ret", &[runs]), ("g", WITH_FRAME, &[runs]), ("h", WITH_FRAME, &[runs])],
            |context, paths, caller, mut graph| {
                promote::run(context, paths, caller, &mut graph);
                assert_eq!(count_ends(&graph, |end| matches!(end, End::Guard { .. })), guards);
                share::run(context, &mut graph);
                assert_eq!(count_ends(&graph, |end| matches!(end, End::Call { .. } | End::CallIndirect { .. })), 0);
                assert_eq!(count_ends(&graph, |end| matches!(end, End::CallSelected { .. })), guards / 2);
            },
        );
    }
}

#[test]
fn inlining_takes_frameless_paths_and_calls_the_rest_late() {
    let early_return = format!("test %edi,%edi; jz 1f; ret; 1: {WITH_FRAME}");
    for (callee, counts, expected) in
        [("ret", &[9000][..], (1, 0)), (&early_return, &[9000, 8990, 10], (1, 1)), (WITH_FRAME, &[9000], (0, 0))]
    {
        with_counts(&[("f", "call g; ret", &[9000]), ("g", callee, counts)], |context, paths, _, mut graph| {
            inline::run(context, paths, &mut graph);
            assert_eq!((graph.inlined.len(), count_ends(&graph, |end| matches!(end, End::Call { .. }))), expected);
        });
    }
}

#[test]
fn a_small_join_is_duplicated_unless_it_calls() {
    for (join, is_duplicated) in [("ret", true), ("call f; ret", false)] {
        let diamond = format!("jz 1f; inc %eax; jmp 2f; 1: dec %eax; 2: {join}");
        with_counts(&[("f", &diamond, &[9000, 4000, 5000, 9000])], |context, _, _, mut graph| {
            let order = order::of_hot_nodes(&graph, &context.settings.weights);
            assert_eq!(order, [0, 2, 3, 1].map(NodeId::new));
            assert_eq!(tails::run(context, &mut graph, &order), is_duplicated);
            assert_eq!(
                matches!(graph.nodes.raw[1].end, End::Jump { to, .. } if to == To::Node(graph.first_added)),
                is_duplicated
            );
        });
    }
}

#[test]
fn a_cold_way_to_a_copied_call_jumps_back_or_is_copied_too() {
    for (join, copied, rejoins) in [("call f; ret", 0, 1), ("call *%rax; 2: jnz 2b; ret", 1, 0)] {
        let code = format!("mov $1,%eax; jz 1f; inc %eax; 1: {join}");
        with_counts(&[("f", &code, &[9, 0, 9, 9, 9][..3 + 2 * copied])], |context, _, function, _| {
            let cold = order::of_cold_blocks(context, function).unwrap();
            assert_eq!((cold.blocks.len(), cold.rejoins.len()), (copied, rejoins));
        });
    }
}
