//! The `relayout` command.

mod cli;

/// A rewrite makes millions of small allocations on several threads, which cost the C library's allocator a sixth of the run.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // Each phase frees much that the next cannot reuse. Kept for the default second, that adds a quarter to the peak.
    // SAFETY: no other thread runs yet.
    unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 0) };
    cli::main()
}
