/// Settings for jemalloc, which Ray preloads into its GCS. `build.rs` exports them, and `MALLOC_CONF` overrides them.
///
/// Without a thread of its own, jemalloc returns memory only while it is being called, and so not after a burst. The
/// last setting is for a connection's buffers, which are long-lived and mostly untouched. Cut from what a far larger reply
/// has left behind, they would be wholly resident.
#[allow(unsafe_code, reason = "jemalloc looks for a `const char *` of this name, which nothing else here has")]
#[unsafe(export_name = "malloc_conf")]
static JEMALLOC_SETTINGS: &[u8; 94] =
    b"background_thread:true,max_background_threads:1,dirty_decay_ms:500,lg_extent_max_active_fit:3\0";

fn main() -> std::process::ExitCode {
    muster::start(muster::gcs::main)
}
