//! Damage to unwind and exception tables.

use super::*;

#[test]
fn wrong_unwind_tables_are_found() {
    let sample = Sample::exceptions();
    // After the first advance, `DW_CFA_def_cfa_offset 16` says that a register was pushed.
    let first_push = |(record, _): (Range<u64>, _)| {
        let rows = record.start + 17..record.end;
        let found = sample.new_bytes(&rows).windows(3).position(|row| row[0] >> 6 == 1 && row[1..] == [0x0e, 16]);
        found.map(|offset| rows.start + offset as u64)
    };
    for (is_new, flaw) in [(true, Flaw::UnwindRow), (false, Flaw::UnwindRecord)] {
        let rows = || sample.records(is_new).into_iter().filter_map(first_push);
        sample.assert_finds(&[flaw], rows().map(|row| sample.flip(row, 1)));
        sample.assert_finds(&[flaw], rows().map(|row| sample.flip(row + 2, 8)));
    }
    sample.assert_finds(
        &[Flaw::UnwindRecord],
        sample.records(true).iter().map(|record| sample.flip(record.0.start + 12, 1)),
    );
    let index = sample.section(".eh_frame_hdr");
    sample.assert_finds(&[Flaw::UnwindIndex], index.step_by(4).map(|word| sample.flip(word, 4)));
}

#[test]
fn wrong_exception_tables_are_found() {
    use gimli::Reader;
    let sample = Sample::exceptions();
    let tables = sample.section(".gcc_except_table.relayout");
    let (mut starts, mut pads, mut actions, mut types) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut encodings = Vec::new();
    for lsda in
        sample.records(true).iter().filter_map(|record| record.1.lsda()).filter(|lsda| tables.contains(&lsda.pointer()))
    {
        let mut rest = Bytes::new(sample.new_bytes(&(lsda.pointer()..tables.end)), gimli::LittleEndian);
        let here = |rest: &Bytes| tables.end - rest.len() as u64;
        assert_eq!(rest.read_u8().unwrap(), 0xff, "the table names a base for its pads");
        let last_type = (rest.read_u8().unwrap() != 0xff).then(|| rest.read_uleb128().unwrap() + here(&rest) - 4);
        encodings.push(here(&rest));
        rest.skip(1).unwrap();
        let end = rest.read_uleb128().unwrap() + here(&rest);
        while here(&rest) < end {
            let [start, _, pad, action] = [(); 4].map(|()| (here(&rest), rest.read_uleb128().unwrap()));
            if pad.1 != 0 {
                starts.push(start.0);
                pads.push(pad.0);
                actions.extend((action.1 != 0).then_some(action.0));
                types.extend(last_type.filter(|_| action.1 != 0));
            }
        }
    }
    sample.assert_finds(&[Flaw::CallSite, Flaw::UnwindRecord], starts.iter().map(|&start| sample.flip(start, 1)));
    // Small numbers read alike with a sign, but the original has no such table.
    let signed = encodings.iter().map(|&encoding| sample.damaged(&sample.write(encoding, &[0x09])));
    let flaws: Vec<_> = signed
        .flat_map(|file| verify_bytes(&sample.before.bytes, &file).unwrap_err().downcast::<Failure>().unwrap().findings)
        .collect();
    assert!(flaws.iter().any(|finding| finding.flaw == Flaw::TableForm), "{flaws:?}");
    sample.assert_finds(&[Flaw::LandingPad], pads.iter().map(|&pad| sample.flip(pad, 2)));
    sample.assert_finds(&[Flaw::Actions], actions.iter().map(|&action| sample.write(action, &[0])));
    sample.assert_finds(&[Flaw::Actions], types.first().map(|&pointer| sample.flip(pointer, 8)));
}

#[test]
fn a_copy_under_an_untested_personality_is_found() {
    let sample = Sample::exceptions();
    sample.assert_finds_renamed(Flaw::Personality, "__gxx_personality_v0", "__own_personality_v0");
}
