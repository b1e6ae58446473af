//! The `relayout` command.

mod cli;

#[global_allocator]
static ALLOCATOR: cli::Allocator = cli::Allocator;

fn main() -> std::process::ExitCode {
    // Each phase frees much that the next cannot reuse. Kept for the default second, that adds a quarter to the peak.
    // SAFETY: no other thread runs yet.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0) };
    cli::main()
}
