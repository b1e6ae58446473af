//! Counts primes by their last digit.

use std::collections::BTreeMap;

#[inline(never)]
fn is_prime(number: u32) -> bool {
    (2..).take_while(|divisor| divisor * divisor <= number).all(|divisor| number % divisor != 0)
}

fn main() {
    let mut counts = BTreeMap::new();
    for prime in (2..env!("LIMIT").parse().unwrap()).filter(|&number| is_prime(number)) {
        *counts.entry(prime % 10).or_insert(0) += 1;
    }
    println!("{counts:?}");
}
