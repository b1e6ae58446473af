//! Any bytes as a profile of any format. What can be read must come back the same from the native format.

#![no_main]

use relayout::profile::{self, Format};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(read) = profile::parse(data) else { return };
    let _ = profile::write(&read, Format::natural(&read), std::io::sink());
    let mut native = Vec::new();
    profile::write(&read, Format::Native, &mut native).expect("the native format holds any profile");
    assert_eq!(profile::parse(&native).expect("our own output can be read"), read);
});
