//! A build script, whose link has to pass through.

fn main() {
    println!("cargo:rustc-env=LIMIT=200000");
}
