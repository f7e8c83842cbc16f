//! Logs go to stderr, filtered by `RUST_LOG`. A thread of their own writes them, so a reader that stalls costs lines,
//! which are counted, and holds up nothing else.

use std::fmt::{self, Debug};
use std::io::{self, IsTerminal, Write};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{Format, Writer, debug_fn};
use tracing_subscriber::fmt::{FormatFields, SubscriberBuilder};

use crate::{process, text};

const MAX_WAITING_LINES: usize = 4096;
/// The writer's pause once it has caught up. Without one, every line of a burst would cost its thread a wake-up.
const GATHERING: Duration = Duration::from_millis(2);
pub const MAX_FIELD_BYTES: usize = 8 << 10;
/// How long a process that is ending waits for the log's reader.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it writes out the lines that wait.
static WORKER: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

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
            .with_writer(in_background(io::stderr()))
            .log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).fmt_fields(printable_fields()).init(),
            LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
        }
    }
}

/// The start of a log that goes elsewhere than to stderr.
pub fn plain_lines(
    stream: impl Write + Send + 'static,
    default_level: &str,
) -> SubscriberBuilder<impl for<'writer> FormatFields<'writer> + Send + Sync, Format, EnvFilter, NonBlocking> {
    tracing_subscriber::fmt()
        .with_env_filter(filter(default_level))
        .with_ansi(false)
        .with_target(false)
        .with_writer(in_background(stream))
        .log_internal_errors(false)
        .fmt_fields(printable_fields())
}

/// Writes out the log, and then runs `last_words`. If there is a log, its reader is not waited for for long.
pub fn finish(last_words: impl FnOnce() + Send + 'static) {
    let Some(worker) = WORKER.lock().take() else { return last_words() };
    let (done, finished) = mpsc::channel::<()>();
    let _ = std::thread::Builder::new().spawn(move || {
        drop(worker);
        last_words();
        drop(done);
    });
    let _ = finished.recv_timeout(LAST_WRITE_TIMEOUT);
}

/// How many lines have been lost to a slow reader.
pub fn dropped() -> u64 {
    DROPPED.get().map_or(0, ErrorCounter::dropped_lines) as u64
}

/// `RUST_LOG` adds to the default level, so a word that is no level cannot silence the log. openraft
/// would log every failed heartbeat; a member says once why it has no leader.
fn filter(default_level: &str) -> EnvFilter {
    let wanted = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default().to_lowercase().replace("warning", "warn");
    EnvFilter::new(format!("{default_level},openraft=off,{wanted}"))
}

/// Any field may hold a user's text, which must neither start a line of its own nor act on a terminal.
fn printable_fields() -> impl for<'writer> FormatFields<'writer> {
    let write = |line: &mut Writer<'_>, field: &Field, value: &dyn Debug| {
        if field.name() != "message" {
            line.write_str(field.name())?;
            line.write_char('=')?;
        }
        fmt::write(&mut FieldValue { line: line.by_ref(), room: MAX_FIELD_BYTES }, format_args!("{value:?}"))
    };
    debug_fn(write).delimited(" ")
}

/// Passes on as much as there is room for, made printable.
struct FieldValue<'a> {
    line: Writer<'a>,
    room: usize,
}

impl fmt::Write for FieldValue<'_> {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        let shown = text::clipped(piece, self.room);
        self.room = self.room.saturating_sub(piece.len());
        if text::is_plain(shown) { self.line.write_str(shown) } else { self.line.write_str(&text::printable(shown)) }
    }
}

fn in_background(stream: impl Write + Send + 'static) -> NonBlocking {
    let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).thread_name("log");
    let (lines, worker) = builder.finish(Sink { stream, reported: 0 });
    let _ = DROPPED.set(lines.error_counter());
    *WORKER.lock() = Some(worker);
    finish_before_aborting();
    lines
}

/// Wraps the hook of [`process::abort_on_panic`], whose report would block on the same reader.
fn finish_before_aborting() {
    let report_and_abort = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some(process::GUARDED_THREAD) {
            finish(|| ());
            let _ = std::thread::Builder::new().spawn(|| {
                std::thread::sleep(LAST_WRITE_TIMEOUT);
                std::process::abort();
            });
        }
        report_and_abort(panic);
    }));
}

struct Sink<W> {
    stream: W,
    /// How many of the dropped lines the log has owned up to.
    reported: u64,
}

impl<W: Write> Write for Sink<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.stream.write(line)
    }

    /// Called whenever no more lines wait, so this line will not be dropped itself.
    fn flush(&mut self) -> io::Result<()> {
        let lines = dropped() - self.reported;
        if lines > 0 {
            self.reported += lines;
            tracing::warn!(lines, "the log was not read in time, so lines were dropped");
        }
        self.stream.flush()?;
        std::thread::sleep(GATHERING);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn no_field_can_forge_a_line_or_command_a_terminal() {
        let (mut reader, writer) = io::pipe().unwrap();
        let logs = tracing_subscriber::fmt().with_ansi(false).without_time().with_target(false);
        let logs = logs.with_writer(std::sync::Mutex::new(writer)).fmt_fields(printable_fields()).finish();
        let name = "a\nERROR\x1b[2J";
        tracing::subscriber::with_default(logs, || {
            tracing::info_span!("span", %name).in_scope(|| tracing::info!(%name, quoted = "b c", "of {name}"));
        });
        let mut log = String::new();
        reader.read_to_string(&mut log).unwrap();
        let shown = r"a\nERROR\u{1b}[2J";
        assert_eq!(log, format!(" INFO span{{name={shown}}}: of {shown} name={shown} quoted=\"b c\"\n"));
    }
}
