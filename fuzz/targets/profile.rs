//! Any bytes as a profile of any format. What can be read must come back the same from the native format.

#![no_main]

use std::fs;
use std::path::Path;

use relayout::{Format, Input, Merge, Monitor};

fn convert(input: &Path, output: &Path, format: Format) -> bool {
    let mut job = Merge::new(vec![Input::new(input)], output);
    job.format = format;
    job.run(&Monitor::default()).is_ok()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let [input, native, again] = ["input", "native", "again"].map(|name| folder.path().join(name));
    fs::write(&input, data).unwrap();
    if convert(&input, &native, Format::Native) {
        for format in [Format::Fdata, Format::Yaml, Format::Propeller] {
            convert(&input, &again, format);
        }
        assert!(convert(&native, &again, Format::Native), "our own output can be read");
        assert!(fs::read(native).unwrap() == fs::read(again).unwrap());
    }
});
