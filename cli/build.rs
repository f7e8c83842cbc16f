//! Links `gcs` for a small resident size.

use std::env;

/// Puts the functions that a GCS runs side by side. They are a tenth of the program, but Linux maps it 64 KiB at a
/// time, so in the compiler's order they bring in most of the rest.
const LAYOUT: &str = "hot-functions.ld";

fn main() {
    println!("cargo::rerun-if-changed={LAYOUT}");
    // Not every linker takes these, so they are only for the toolchain's own.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    let has_other_linker = env::var_os("RUSTC_LINKER").is_some() || flags.contains("link");
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") && !has_other_linker {
        println!("cargo::rustc-link-arg-bin=gcs=-T{}/{LAYOUT}", env!("CARGO_MANIFEST_DIR"));
        println!("cargo::rustc-link-arg-bin=gcs=-Wl,--export-dynamic-symbol=malloc_conf");
    }
}
