//! What each option of BOLT's tools means here.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionKind {
    Output,
    Profile,
    SaveYaml,
    Instrument,
    ProfileFile,
    AppendPid,
    AggregateOnly,
    ProfileFormat,
    /// The functions to leave alone.
    Skip(ListIn),
    /// The functions to move.
    Only(ListIn, NameSyntax),
    Threads,
    NoThreads,
    HideYaml,
    NoInlining,
    HugePages,
    NoHugePages,
    Help,
    Version,
    /// Any correct output will do, or what it asks for always holds.
    Hint,
    /// Asks for something that relayout does not do, which this says.
    Refused(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListIn {
    Value,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameSyntax {
    Patterns,
    Literal,
}

pub struct KnownOption {
    pub kind: OptionKind,
    pub takes_value: bool,
}

use OptionKind::*;

/// A name that ends in `=` takes a value, which may be the next word. One that ends in `*` is a prefix.
/// The first row that fits decides.
const TABLE: &[(OptionKind, &str)] = &[
    (Output, "o="),
    (Profile, "data= b= perfdata= p="),
    (SaveYaml, "w="),
    (Instrument, "instrument"),
    (ProfileFile, "instrumentation-file="),
    (AppendPid, "instrumentation-file-append-pid"),
    (AggregateOnly, "aggregate-only"),
    (ProfileFormat, "profile-format="),
    (Skip(ListIn::Value), "skip-funcs="),
    (Skip(ListIn::File), "skip-funcs-file="),
    (Only(ListIn::Value, NameSyntax::Patterns), "funcs="),
    (Only(ListIn::File, NameSyntax::Patterns), "funcs-file="),
    (Only(ListIn::Value, NameSyntax::Literal), "funcs-no-regex="),
    (Only(ListIn::File, NameSyntax::Literal), "funcs-file-no-regex="),
    (Threads, "thread-count="),
    (NoThreads, "no-threads"),
    (HideYaml, "q"),
    (NoInlining, "no-inline skip-inline="),
    (HugePages, "hugify"),
    (NoHugePages, "no-huge-pages"),
    (Help, "h help help-*"),
    (Version, "version"),
    // Debug information is always updated, and the output always survives strip.
    (Hint, "update-debug-sections use-gnu-stack keep-aranges update-branch-protection allow-stripped"),
    // Counts are in their file at every moment, from every process.
    (
        Hint,
        "instrumentation-sleep-time= instrumentation-no-counters-clear instrumentation-wait-forks \
         instrumentation-binpath= instrumentation-max-size= conservative-instrumentation instrument-calls \
         instrument-hot-only no-lse-atomics runtime-instrumentation-lib= runtime-hugify-lib= runtime-lib-init-hook=",
    ),
    // Profiles are told apart by their content, and always matched to a changed binary.
    (
        Hint,
        "ba basic-events nl pa ignore-build-id ignore-interrupt-lbr impute-trace-fall-through max-samples= \
         filter-mem-profile parse-mem-profile infer-stale-profile infer-fall-throughs iterative-guess \
         match-profile-with-function-hash match-with-call-graph name-similarity-function-matching-threshold= \
         profile-ignore-hash profile-use-dfs stale-matching-max-func-size= stale-matching-min-matched-block= \
         equalize-bb-counts fix-block-counts fix-func-counts",
    ),
    (
        Hint,
        "profile-density-cutoff-hot= profile-density-threshold= stale-matching-cost-block-dec= \
         stale-matching-cost-block-inc= stale-matching-cost-block-unknown-inc= stale-matching-cost-jump-dec= \
         stale-matching-cost-jump-inc= stale-matching-cost-jump-unknown-ft-inc= stale-matching-cost-jump-unknown-inc= \
         stale-matching-even-flow-distribution stale-matching-join-islands stale-matching-rebalance-unknown \
         stale-matching-with-pseudo-probes",
    ),
    // Layout.
    (
        Hint,
        "reorder-blocks= reorder-functions= reorder-functions-use-hot-size function-order= hot-functions-at-end \
         split-functions split-all-cold split-eh split-strategy= split-threshold= split-align-threshold= \
         cold-threshold= execution-count-threshold= lite lite-threshold-count= lite-threshold-pct= tsp-threshold= \
         min-branch-clusters use-edge-counts cg-from-perf-data cg-ignore-recursive-calls cg-use-split-hot-size \
         bolt-seed= align-text= align-blocks align-blocks-min-size= align-blocks-threshold= align-functions= \
         align-functions-max-bytes= align-macro-fusion= block-alignment= preserve-blocks-alignment \
         use-compact-aligner x86-align-branch-boundary-hot-only use-old-text jump-tables= reorder-data= \
         reorder-data-algo= reorder-data-inplace reorder-data-max-bytes= reorder-data-max-symbols= reorder-symbols= \
         reorder-skip-symbols= call-power= call-scale= jump-power= cdsort-cache-entries= cdsort-max-chain-size= \
         ext-tsp-chain-split-threshold= ext-tsp-max-chain-size= x86-align-branch= x86-align-branch-boundary= \
         x86-branches-within-32B-boundaries",
    ),
    // Other passes.
    (
        Hint,
        "icf plt= peepholes= tail-duplication= frame-opt= frame-opt-rm-stores shrink-wrapping-threshold= assume-abi \
         eliminate-unreachable simplify-conditional-tail-calls sctc-mode= simplify-rodata-loads shorten-instructions \
         strip-rep-ret x86-strip-redundant-address-size reg-reassign use-aggr-reg-reassign jt-footprint-reduction \
         jt-footprint-optimize-for-icache memcpy1-spec= inline-all inline-ap inline-limit= inline-max-iters= \
         inline-memcpy inline-small-functions inline-small-functions-bytes= force-inline= \
         indirect-call-promotion= indirect-call-promotion-calls-topn= indirect-call-promotion-jump-tables-topn= \
         indirect-call-promotion-mispredict-threshold= indirect-call-promotion-topn= \
         indirect-call-promotion-use-mispredicts icp= icp-calls-remaining-percent-threshold= icp-calls-topn= \
         icp-calls-total-percent-threshold= icp-funcs= icp-jt-remaining-percent-threshold= icp-jt-topn= \
         icp-jt-total-percent-threshold= icp-mp-threshold= icp-top-callsites= icp-topn= icp-eliminate-loads \
         icp-inline icp-jt-targets icp-jump-tables-targets icp-old-code-sequence icp-use-mp clone-constant-island \
         compact-code-model elim-link-veneers group-stubs aarch64-relaxation cmov-conversion \
         cmov-conversion-bias-threshold= cmov-conversion-convert-rbp-stack-mem-operand \
         cmov-conversion-convert-stack-mem-operand cmov-conversion-misprediction-threshold= \
         experimental-shrink-wrapping funcs-file-fop= funcs-fop= icf-dfs inline-ignore-cfi inline-ignore-leaf-cfi \
         loop-inversion-opt three-way-branch tail-duplication-cache-backward-weight= \
         tail-duplication-const-copy-propagation tail-duplication-max-cache-distance= \
         tail-duplication-maximum-duplication= tail-duplication-minimum-duplication= tail-duplication-minimum-offset=",
    ),
    // How BOLT goes about its analysis.
    (
        Hint,
        "relocs strict no-scan force-patch force-data-relocations max-data-relocations= terminal-trap \
         terminal-x86-hlt check-encoding verify-cfg fail-on-invalid-padding sequential-disassembly tasks-per-thread= \
         debug-thread-count= cu-processing-batch-size= r11-availability= retpoline-lfence bolt-info \
         always-convert-to-ranges auth-traps-on-failure",
    ),
    // What BOLT prints.
    (
        Hint,
        "v= dyno-stats dyno-stats-all dyno-stats-scale= print= print-dyno-opcode-stats= print-function-statistics= \
         print-only= print-only-file= print-pseudo-probes= print-sorted-by= print-sorted-by-order= print-* time-* \
         top-called-limit= top-functions-for-profile-quality-check= percentile-for-profile-quality-check= \
         report-bad-layout= report-stale show-density dump-data debug-skeleton-cu dot-tooltip-code color \
         never-print stats",
    ),
    // These shape only a comparison or a heat map, which are refused.
    (
        Hint,
        "display-count= ignore-lto-suffix ignore-unchanged match-by-hash normalize-by-bin1 skip-non-simple \
         block-size= line-size= max-address= min-address=",
    ),
    (
        Refused("writes no such file"),
        "asm-dump dump-cg= dump-dot-all dump-dot-func= generate-function-order= generate-link-sections= keep-tmp \
         log-file= stoke stoke-out=",
    ),
    (
        Refused("does not rewrite kernels"),
        "alt-inst-feature-size= alt-inst-has-padlen long-jump-labels keep-nops dump-*",
    ),
    (Refused("adds no retpolines"), "insert-retpolines"),
    (Refused("keeps the old code valid, and adds no traps"), "trap-old-code trap-avx512 break-funcs="),
    (Refused("defines no symbols for hot code or data"), "hot-text hot-data hot-text-move-sections="),
    (Refused("chooses addresses by itself"), "custom-allocation-vma= pad-funcs= pad-funcs-before="),
    (Refused("removes nothing; run strip on the output"), "remove-symtab"),
    (Refused("writes no BOLT note"), "bolt-id="),
    (Refused("always keeps an address map; drop this option, and give perf2bolt the original binary"), "enable-bat"),
    (Refused("takes no such limit; see -skip-funcs and -funcs"), "max-funcs="),
    (Refused("uses a stale profile as far as it goes; see `relayout inspect -p`"), "stale-threshold="),
    (Refused("compares builds with `relayout compare`"), "data2= diff-only"),
    (Refused("draws heat maps with `relayout compare --html`"), "heatmap="),
    (Refused("adds no marks to functions"), "mark-funcs"),
    (Refused("scans for no gadgets"), "scanners="),
    (Refused("cannot decode or filter such a recording"), "itrace= spe pid= perf-script-events="),
    (Refused("writes no pseudo probes"), "profile-write-pseudo-probes"),
    (
        Refused("finds and writes debug files beside the binary, and adds no index"),
        "dwp= dwarf-output-path= comp-dir-override= create-debug-names-section",
    ),
];

/// `option` is without its dashes.
pub fn look_up(option: &str) -> Option<KnownOption> {
    let mut names = TABLE.iter().flat_map(|(kind, names)| names.split_whitespace().map(|name| (*kind, name)));
    let fits =
        |name: &str| name.strip_suffix('*').map_or(name.trim_end_matches('=') == option, |p| option.starts_with(p));
    names.find(|(_, name)| fits(name)).map(|(kind, name)| KnownOption { kind, takes_value: name.ends_with('=') })
}
