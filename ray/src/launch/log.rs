//! The GCS's log, in the file and the form that Ray asks for. Ray relays whatever is on stderr to every driver.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use muster_common::{Time, logging};
use serde_json::{Map, Value};
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::Launch;
use crate::rotation::{RotatingFile, append_to};

impl Launch {
    /// Ray hands over `/dev/null`, and names the files.
    pub fn start_log(&self) -> anyhow::Result<()> {
        if let Some(path) = self.flag("stderr_filepath") {
            rustix::stdio::dup2_stderr(append_to(Path::new(path)).with_context(|| format!("cannot open {path}"))?)?;
        }
        let config = self.config()?.log;
        let log: Box<dyn Write + Send> = match self.flag("stdout_filepath") {
            Some(path) => {
                let file = RotatingFile::open(path.into(), config.rotate_at.unwrap_or(u64::MAX), config.backups);
                Box::new(file.with_context(|| format!("cannot open {path}"))?)
            }
            None => Box::new(io::stdout()),
        };
        let lines = logging::plain_lines(log, config.level);
        if config.is_json {
            lines.event_format(RayJson).init()
        } else {
            lines.init()
        }
        Ok(())
    }
}

/// As Ray's own C++ writes it.
pub fn ray_timestamp() -> String {
    let now = std::time::UNIX_EPOCH + std::time::Duration::from_millis(Time::now().unix_ms());
    humantime::format_rfc3339_millis(now).to_string().replace('T', " ").replace('.', ",").replace('Z', "")
}

/// With the keys of stock's lines, so that one parser reads all of a node's logs.
struct RayJson;

impl<S, N> FormatEvent<S, N> for RayJson
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> std::fmt::Result {
        let mut line = Fields(Map::new());
        event.record(&mut line);
        let (Fields(mut line), origin) = (line, event.metadata());
        line.insert("asctime".into(), ray_timestamp().into());
        line.insert("levelname".into(), origin.level().as_str()[..1].into());
        line.insert("component".into(), "gcs_server".into());
        line.insert("filename".into(), origin.file().into());
        line.insert("lineno".into(), origin.line().into());
        writeln!(writer, "{}", Value::Object(line))
    }
}

struct Fields(Map<String, Value>);

impl tracing::field::Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), muster_common::text::clipped(value, logging::MAX_FIELD_BYTES).into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
