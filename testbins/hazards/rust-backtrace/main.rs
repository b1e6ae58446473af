// A captured backtrace starts behind the frame of the function that captures, which is known by its address.
// The frames of untrained code keep their names.
use std::backtrace::Backtrace;
use std::hint::black_box;

#[inline(never)]
fn parse(number: u32, rare: bool) -> Option<Backtrace> {
    if rare { black_box(Some(Backtrace::force_capture())) } else { (number % 1000 == 999).then(Backtrace::force_capture) }
}

fn main() {
    let mut errors: Vec<_> = (0..20_000).filter_map(|number| parse(black_box(number), black_box(false))).collect();
    if std::env::args().len() > 1 {
        errors.extend(parse(0, black_box(true)));
        for error in [&errors[0], &errors[20]] {
            let frames = format!("{error}");
            // A stripped file has no names.
            assert!(!frames.contains(".cold"), "{frames}");
            // On AArch64 the original shows these frames too.
            assert!(cfg!(target_arch = "aarch64") || !frames.contains("backtrace_rs"), "{frames}");
        }
    }
    println!("{} errors", errors.len());
}
