// Prints a backtrace from hot code, and with an argument panics on a path that training never takes.
use std::backtrace::Backtrace;
use std::hint::black_box;

#[inline(always)]
fn check(value: usize, limit: usize) -> usize {
    if value == 7 {
        println!("{}", Backtrace::force_capture());
    }
    assert!(value < limit, "too large");
    value * 3
}

#[inline(never)]
fn total(count: usize, limit: usize) -> usize {
    (0..count).map(|value| check(black_box(value), limit)).sum()
}

fn main() {
    let limit = if std::env::args().count() > 1 { 50 } else { 1000 };
    println!("{}", total(black_box(100), limit));
}
