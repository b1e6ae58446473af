use super::*;
use crate::address::OldAddr;
use crate::arch::Decoded;
use crate::program::Exit;
use crate::program::tests::Sample;

/// Blocks of random sizes with random branches, in a random order.
#[test]
fn every_branch_reaches_its_label_and_only_a_far_one_is_long() {
    const BLOCKS: usize = 60;
    let mut random = fastrand::Rng::with_seed(1);
    let block = |id| format!(".fill {},1,0xfc; jz .L{}; .L{id}:\n", random.usize(1..40), random.usize(..BLOCKS));
    let sample = Sample::new(&[("f", &((0..BLOCKS).map(block).collect::<String>() + "ret"))], "");
    let (program, cfg) = (sample.program, sample.cfg(0).unwrap());
    let mut order: Vec<_> = cfg.ids().collect();
    for _ in 0..100 {
        let mut body = Body::new(program, &cfg);
        for (&id, block) in order.iter().map(|id| (id, cfg.block(*id))) {
            body.place(id.into());
            body.copy(cfg.body(id).1, &[]);
            if let Exit::Branch { to, condition } = block.exit {
                let ways = [to, block.next].map(|to| Destination::block_or(to, block.end()));
                body.branch(cfg.terminator(id).unwrap(), condition, ways, Likelier::Taken);
            }
        }
        let (assembled, places) = body.assemble(&[], Vec::new(), |_, id| id.into()).unwrap();
        let (mut decoded, place) =
            (Decoded::default(), |id| OldAddr::new(places[Label::from(id)].unwrap().offset.into()));
        program.isa.decode(&assembled.parts[0].code.bytes, OldAddr::ZERO, &Default::default(), &mut decoded);
        for id in cfg.ids().filter(|&id| cfg.block(id).is_branch()) {
            let mut later = decoded.insts.iter().skip_while(|inst| inst.address < place(id) || !inst.flow.is_branch());
            let (branch, jump) = (later.next().unwrap(), later.next().filter(|inst| inst.flow.is_direct()));
            let mut ways = [branch.target, jump.map_or(branch.end(), |jump| jump.target)];
            if branch.flow != cfg.terminator(id).unwrap().flow {
                ways.reverse();
            }
            assert_eq!(ways, [cfg.block(id).taken(), cfg.block(id).next].map(|to| place(to.unwrap())));
            assert!(jump.is_none_or(|jump| jump.target != jump.end()));
            assert!(branch.len == 2 || branch.target.distance_from(branch.address).abs() > 120);
        }
        random.shuffle(&mut order[1..]);
    }
}
