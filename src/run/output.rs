//! The one rule for "same output": the same bytes, but for timings, the metric and the binary's folder.

use std::io::{self, Read};
use std::sync::LazyLock;

use bstr::ByteSlice;
use regex::bytes::Regex;
use xxhash_rust::xxh3::Xxh3;

use super::metric::Metric;

const PIECE: usize = 1 << 20;

/// A number with a unit of time or a rate, or one that follows a word for such a thing.
static TIMING: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"[0-9][0-9.,:]*(?:e[-+]?[0-9]+)?";
    let units = r"(?:[mnu]|\xc2\xb5)?s(?:ec(?:ond)?s?)?|milli\w*|min(?:ute)?s?|cycles|ticks|fps|\w*/s(?:ec)?";
    let words = r"time|elapsed|took|duration|latency|throughput|speed|real|user|sys|wall|cpu|seconds";
    let pattern = format!(r"(?i-u)(?:{words})\w*[ \t:=\x22]+(?:[0-9]+m)?{number}|(?:[0-9]+m)?{number} ?(?:{units})\b");
    Regex::new(&pattern).expect("the pattern is valid")
});

/// A hash that is equal for the same output. The text may be larger than memory.
pub fn digest(mut text: impl Read, folder: &[u8], metric: Option<&Metric>) -> io::Result<u64> {
    let (mut hash, mut pending) = (Xxh3::new(), Vec::new());
    loop {
        let is_last = text.by_ref().take(PIECE as u64).read_to_end(&mut pending)? < PIECE;
        pending = pending.replace(folder, "");
        // The last bytes may be the start of the folder, and the last line that of a timing.
        let certain = pending.len().saturating_sub(folder.len());
        let end = if is_last { pending.len() } else { pending[..certain].rfind_byte(b'\n').unwrap_or(certain) };
        // A digit stands in for the metric, so that its unit still reads as part of a timing.
        let (mut text, mut copied) = (Vec::with_capacity(end), 0);
        for place in metric.iter().flat_map(|metric| metric.places(&pending[..end])) {
            text.extend(pending[copied..place.start].iter().chain(b"0"));
            copied = place.end;
        }
        text.extend_from_slice(&pending[copied..end]);
        TIMING.split(&text).for_each(|part| hash.update(part));
        pending.drain(..end);
        if is_last {
            return Ok(hash.digest());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether two runs differ that print `line` with their own folder for `@` and their own number for `#`.
    fn differs(line: &str) -> bool {
        let of_run = |folder, number| {
            digest(line.replace('@', folder).replace('#', number).as_bytes(), folder.as_bytes(), None).unwrap()
        };
        of_run("/tmp/a", "9") != of_run("/tmp/b", "12")
    }

    #[test]
    fn timings_are_no_difference() {
        for line in ["done in #s", "0.# ms", "# µs each", "Elapsed: #", "real\t0m0.#s", "# MB/s", "{\"time_us\": #}"] {
            assert!(!differs(line), "{line}");
        }
    }

    #[test]
    fn results_are_a_difference_even_beside_timings() {
        for line in ["#", "sum # in 3 s", "took 3 ms, # rows", "# solutions", "pi = 3.#", "@/prog#"] {
            assert!(differs(line), "{line}");
        }
    }

    #[test]
    fn a_timing_or_the_folder_may_lie_across_the_border_of_two_pieces() {
        for padding in (PIECE - 8..PIECE).step_by(3).map(|size| "x".repeat(size)) {
            assert!(!differs(&format!("\n{padding}\ntook # ms\nend")) && !differs(&format!("{padding}@/prog @")));
        }
    }
}
