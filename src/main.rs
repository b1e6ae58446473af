//! The `relayout` command.

mod cli;

/// A rewrite makes millions of small allocations on several threads, which cost the C library's allocator a sixth of the run.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
