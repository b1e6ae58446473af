//! Training that is far shorter than real use.

use std::fs;
use std::path::PathBuf;

use crate::binary::Binary;
use crate::common::*;

const STAGES: usize = 250;

/// A program that goes through many stages as often as it is told. In the first round all conditions are false, but
/// for those of every other stage if it `is_mixed`. `hint` wraps them, and so stands in for a compiler's profile.
fn pipeline(dir: &Scratch, hint: &str, is_mixed: bool) -> PathBuf {
    let mut source =
        format!("#include <stdio.h>\n#include <stdlib.h>\n#define RARE(x) {hint}\nvolatile unsigned sum;\n");
    source += "__attribute__((noipa)) void shared(unsigned x) { sum = sum * 31 + x; }\n";
    for stage in 0..STAGES {
        let step =
            |bit: usize| format!("if (RARE(round >> {bit} & 1)) {{ sum += {stage}; sum ^= round; }} sum += {bit};");
        source += &format!(
            "__attribute__((noipa)) void later{stage}(void) {{ sum ^= {stage}; }}\n\
             __attribute__((noipa)) void stage{stage}(unsigned round) {{\n\
             if (RARE(round & 1)) later{stage}(); shared(round); {} }}\n",
            (1..5).map(step).collect::<String>()
        );
    }
    let calls: String = (0..STAGES)
        .map(|stage| format!("stage{stage}(round ^ {}); ", if is_mixed { stage % 2 * 31 } else { 0 }))
        .collect();
    source += &format!(
        "int main(int argc, char **argv) {{\n\
         for (unsigned round = 0, rounds = atoi(argv[1]); round < rounds; round++) {{ {calls} }}\n\
         printf(\"%u\\n\", sum); }}\n"
    );
    fs::write(dir.join("main.c"), source).unwrap();
    command!["gcc", "-O1", "-freorder-blocks-algorithm=stc", dir.join("main.c"), "-o", dir.join("prog")].ok();
    dir.join("prog")
}

#[test]
fn what_thin_training_missed_is_laid_out_by_estimate() {
    let dir = Scratch::new();
    let (program, fast) = (pipeline(&dir, "__builtin_expect(x, 1)", true), dir.join("fast"));
    // Running the same again shows nothing new.
    for runs in 1..=2 {
        let profile = train(&program, &["1"]);
        assert_eq!([entries(&program, &profile, "stage6"), entries(&program, &profile, "later6")], [runs, 0]);
        let summary = optimize(&program, &profile, &fast);
        assert_is_verified(&summary);
        assert!(
            summary["matching"]["is_thin"] == true && summary["warnings"].to_string().contains("looks thin"),
            "{summary}"
        );
        assert_eq!(command![&fast, "40"].ok(), command![&program, "40"].ok());
        assert_old_code_is_idle(&program, &fast, &["stage6", "later6"], |copy| command![copy, "2"]);
    }
    let summary = optimize(&program, &train(&program, &["5000"]), &fast);
    assert_eq!((&summary["matching"]["is_thin"], &summary["warnings"]), (&false.into(), &serde_json::json!([])));
}

#[test]
fn thin_training_does_not_overrule_a_compiler_that_knew_better() {
    let dir = Scratch::new();
    let (program, fast) = (pipeline(&dir, "__builtin_expect(x, 0)", false), dir.join("fast"));
    let summary = optimize(&program, &train(&program, &["1"]), &fast);
    let is_left =
        |pinned: &serde_json::Value| pinned["name"] == "shared" && pinned["reason"].to_string().contains("thin");
    assert!(summary["pinned"].as_array().unwrap().iter().any(is_left), "{summary}");
    assert_eq!(command![&fast, "40"].ok(), command![&program, "40"].ok());
    assert_new_code_runs(&fast, |copy| command![copy, "1"]);
}

#[test]
fn broken_off_traces_are_joined_up() {
    let dir = Scratch::new();
    let (binary, fast) = (Binary::open(pipeline(&dir, "__builtin_expect(x, 1)", true)), dir.join("fast"));
    let whole = crate::branch_records(&binary, &binary.matched(&train(&binary.path, &["1"])));
    let mut random = fastrand::Rng::with_seed(3);
    let traces: Vec<&str> = whole.lines().filter(|_| random.u8(..4) > 0).collect();
    assert_is_verified(&optimize(&binary.path, &binary.file(".traces", traces.join("\n")), &fast));
    assert_eq!(command![&fast, "40"].ok(), command![&binary.path, "40"].ok());
    let stages: Vec<String> = (0..20).map(|stage| format!("stage{stage}")).collect();
    let stages: Vec<&str> = stages.iter().map(String::as_str).collect();
    assert_old_code_is_idle(&binary.path, &fast, &stages, |copy| command![copy, "1"]);
    // What no trace has seen is copied too, but lies apart.
    assert_old_code_is_idle(&binary.path, &fast, &["stage6"], |copy| command![copy, "2"]);
    assert_eq!(command!["nm", fast].ok().matches(" stage6.cold\n").count(), 2, "the old code, and a part of the copy");
}
