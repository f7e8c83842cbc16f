//! Logs go to stderr, filtered by `RUST_LOG`.

use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, Default, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Logging {
    /// The form of log lines; RUST_LOG sets their level
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    pub log_format: LogFormat,
}

impl Logging {
    pub fn start(&self, default_level: &str) {
        let logs = tracing_subscriber::fmt()
            .with_env_filter(filter(default_level))
            .with_target(false)
            .with_writer(std::io::stderr)
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => logs.json().flatten_event(true).init(),
        }
    }
}

/// For a GCS that Ray started. Ray relays whatever is on stderr to every driver.
pub fn start_on_stdout() {
    tracing_subscriber::fmt().with_env_filter(filter("info")).with_ansi(false).log_internal_errors(false).init();
}

/// `RUST_LOG` adds to the default level, so a word that is no level cannot silence the log.
fn filter(default_level: &str) -> EnvFilter {
    let wanted = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default().to_lowercase().replace("warning", "warn");
    EnvFilter::new(format!("{default_level},{wanted}"))
}
