//! Lets the jemalloc that Ray preloads find its settings in `gcs`, since a program exports nothing by itself.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // It is not among the sources, since Cargo keeps this script's output when they move.
    let exports = std::env::var("OUT_DIR")? + "/gcs.exports";
    std::fs::write(&exports, "{ malloc_conf; };\n")?;
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-bin=gcs=-Wl,--dynamic-list={exports}");
    Ok(())
}
