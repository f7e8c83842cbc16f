//! `--since` and `--until`.

use std::time::UNIX_EPOCH;

use anyhow::Context;
use muster_common::settings::SELECTORS;
use muster_common::{Time, text, time};

/// In Unix milliseconds.
#[derive(clap::Args)]
pub struct Period {
    /// From a date or time in UTC, such as 2027-01-31 or '2027-01-31 14:00', or from so long ago, such as 7d
    #[arg(long, value_name = "WHEN", value_parser = |when: &str| parse(when, Time::now()), help_heading = SELECTORS)]
    pub since: Option<u64>,

    /// Up to then; a date means its start
    #[arg(long, value_name = "WHEN", value_parser = |when: &str| parse(when, Time::now()), help_heading = SELECTORS)]
    pub until: Option<u64>,
}

impl Period {
    pub fn is_given(&self) -> bool {
        self.since.or(self.until).is_some()
    }
}

fn parse(when: &str, now: Time) -> anyhow::Result<u64> {
    const START_OF_A_MONTH: &str = "0000-00-01 00:00:00";
    let when = when.trim().to_uppercase();
    if let Ok(ago) = text::parse_duration(when.trim_end_matches("AGO")) {
        return Ok((now - ago).unix_ms().max(1));
    }
    let time = when.trim_end_matches('Z');
    let today = humantime::format_rfc3339(UNIX_EPOCH + (now - Time::AT_ONCE)).to_string();
    let time = if time.contains('-') { time.into() } else { format!("{} {time:0>5}", &today[..10]) };
    let whole = format!("{time}{}", START_OF_A_MONTH.get(time.len()..).unwrap_or_default());
    let since_1970 = humantime::parse_rfc3339_weak(&whole).ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let expected =
        "expected a date or time in UTC, such as 2027-01-31 or '2027-01-31 14:00', or a duration, such as 7d";
    Ok(time::millis(since_1970.context(expected)?).max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_times_and_durations_read_as_people_type_them() {
        let hours = |count: u64| count * 3_600_000;
        let now = Time::from_unix_ms(hours(40 * 24 + 12));
        for (typed, meant) in [
            ("1970-02", 31 * 24),
            ("1970-01-02", 24),
            ("1970-01-02 03:00", 27),
            ("1970-01-02t03:00:00z", 27),
            ("9:00", 40 * 24 + 9),
            ("2D", 38 * 24 + 12),
            ("1h ago", 40 * 24 + 11),
        ] {
            assert_eq!(parse(typed, now).unwrap(), hours(meant), "{typed}");
        }
        for bad in ["", "7", "yesterday", "1970-13-01", "02/01/1970", "1970-01-02T03:00:00+02:00", "é"] {
            assert!(parse(bad, now).is_err(), "{bad}");
        }
    }
}
