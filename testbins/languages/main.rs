// Panics through a frame that has something to drop.
use std::hint::black_box;

struct Noisy(u64);

impl Drop for Noisy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("dropped {}", self.0);
        }
    }
}

#[inline(never)]
fn work(round: u64, failing: u64) -> u64 {
    let guard = Noisy(round);
    assert_ne!(round, failing);
    black_box(guard.0.to_string()).len() as u64
}

fn main() {
    let failing = if std::env::args().len() > 1 { 500 } else { 0 };
    std::panic::set_hook(Box::new(|_| {}));
    let rounds = (1..20_000).map(|round| std::panic::catch_unwind(|| work(round, failing)).unwrap_or(1000));
    println!("{}", rounds.sum::<u64>());
}
