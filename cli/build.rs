//! Lets the jemalloc that Ray preloads find its settings in `gcs`, since a program exports nothing by itself.

fn main() {
    println!("cargo::rerun-if-changed=gcs.exports");
    println!("cargo::rustc-link-arg-bin=gcs=-Wl,--dynamic-list={}/gcs.exports", env!("CARGO_MANIFEST_DIR"));
}
