//! Acting as `llvm-bolt`, `perf2bolt` and `merge-fdata`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use relayout::{Bolt, BoltOutcome};

use super::console::{Console, is_broken_pipe};
use super::optimize;

pub fn run(job: &Bolt, console: &Console) -> Result<ExitCode> {
    match job.run(&console.monitor, &mut io::stdout()) {
        Ok(BoltOutcome::Done) => {}
        Ok(BoltOutcome::Merged(warnings)) => console.warn_all(&warnings),
        Ok(BoltOutcome::Instrumented(summary)) => console.warn_all(&summary.warnings),
        Ok(BoltOutcome::Optimized(output, summary)) => {
            optimize::warn(&summary, console);
            console.tell(|out| optimize::write(out, &output, &summary))?;
        }
        // Only an error of standard output comes without the name of a file.
        Err(error) if error.chain().count() == 1 && error.downcast_ref().is_some_and(is_broken_pipe) => {}
        Err(error) => return Err(error),
    }
    Ok(ExitCode::SUCCESS)
}
