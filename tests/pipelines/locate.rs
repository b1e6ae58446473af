//! `relayout locate`.

use crate::common::*;

#[test]
fn addresses_lead_back_to_the_original_also_after_strip() {
    let dir = Scratch::new();
    let original =
        Case::named("debug/steps").with_flags("-Wl,--build-id=0x0123456789abcdef").build(Toolchain::DEFAULT, &dir);
    let optimized = dir.join("optimized");
    optimize(&original, &train(&original, &[]), &optimized);
    let (map, before, new_code) =
        (StoredMap::read(&optimized), Image::read(&original), Image::read(&optimized).new_code());
    command!["strip", optimized].ok();

    let (old, new) = &map.copies[0];
    let text = relayout!["locate", optimized, format!("{new:#X}"), format!("{:x}", old.start), "7fffffff0000"].ok();
    let old = old.start;
    assert_eq!(text, format!("build id 0123456789abcdef\n{new:#x} {old:#x}\n{old:#x} {old:#x}\n0x7fffffff0000 none\n"));

    let found = relayout!["locate", optimized, "--json"].args(new_code.clone().map(|at| format!("{at:x}"))).json();
    let all = found["addresses"].as_array().unwrap();
    for (old, new) in map.copies.iter().flat_map(|(old, new)| old.clone().zip(*new..)) {
        let own = &all[(new - new_code.start) as usize];
        assert!(own["address"] == new && own["original"] == old && own["inlined_at"].is_null(), "{own}");
    }
    let is_in = |name, at: &serde_json::Value| at.as_u64().is_some_and(|at| before.symbols(name)[0].contains(&at));
    assert!(all.iter().any(|own| is_in("leaf", &own["original"]) && is_in("main", &own["inlined_at"])), "{found}");

    let plain = relayout!["locate", original, "1000"].outcome();
    assert!(plain.status.code() == Some(1) && plain.stderr.contains("prog: relayout has not optimized it"), "{plain}");
    assert_eq!(relayout!["locate", optimized, "main"].outcome().status.code(), Some(2));
}
