//! Reading what people type, and writing what they read.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{Invalid, require, time};

const MAX_NAME_BYTES: usize = 512;

/// Far beyond any real setting, and small enough that sums of durations cannot overflow.
const LONGEST: Duration = Duration::from_hours(10 * 366 * 24);

pub fn check_name(what: &str, name: &str) -> Result<(), Invalid> {
    require!(!name.is_empty(), "{what} cannot be empty");
    require!(name.len() <= MAX_NAME_BYTES, "{what} can have at most {MAX_NAME_BYTES} bytes");
    require!(!name.contains(char::is_control), "{what} cannot hold control characters");
    Ok(())
}

/// For flags that may be repeated, where one of two values would otherwise be dropped without a word.
pub fn check_distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a str>) -> Result<(), Invalid> {
    let mut seen = std::collections::BTreeSet::new();
    let repeated = names.into_iter().find(|name| !seen.insert(*name));
    repeated.map_or(Ok(()), |name| Err(Invalid(format!("{what} {} is given twice", excerpt(name)))))
}

/// Whether it is all visible ASCII and spaces. Much quicker than finding out through [`printable`].
pub fn is_plain(text: &str) -> bool {
    // Without an early exit, the compiler takes many bytes at a time.
    text.bytes().fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~'))
}

/// Escapes whatever a terminal or a log reader would act on instead of showing.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => shown.extend(letter.escape_unicode()),
            _ if letter.is_control() => shown.extend(letter.escape_default()),
            _ => shown.push(letter),
        }
    }
    shown
}

/// At most `bytes` of `text`, for keeping what a peer wrote.
pub fn clipped(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// What a user typed, fit to be quoted back in a message.
pub fn excerpt(text: &str) -> String {
    printable(clipped(text, 80))
}

pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    // To humantime `M` is months, which nobody who types `5M` here means.
    let duration = humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| Invalid("expected a duration with its unit, such as 100ms, 10s or 5m".into()))?;
    require!(duration <= LONGEST, "a duration can be at most 10 years");
    Ok(duration)
}

/// A duration that paces a loop, and so cannot be zero.
pub fn parse_period(text: &str) -> Result<Duration, Invalid> {
    let period = parse_duration(text)?;
    require!(period >= Duration::from_millis(1), "it must be at least 1ms");
    Ok(period)
}

/// `4G` is 4 × 10⁹ bytes and `4GiB` is 4 × 2³⁰, as in Kubernetes. A bare number is bytes, but a small one is refused:
/// to Slurm it is megabytes.
pub fn parse_size(text: &str) -> Result<u64, Invalid> {
    const SURELY_BYTES: f64 = (16 << 20) as f64;
    let text = text.trim();
    if let Ok(number) = text.parse::<f64>() {
        require!(number <= 0.0 || number >= SURELY_BYTES, "it needs a unit: write {text}MiB, {text}GiB or {text}B");
    }
    Ok(text.parse::<ByteSize>().map_err(|_| Invalid("expected a size, such as 512MiB or 4G".into()))?.as_u64())
}

/// Reads `K=V`, without the spaces around either.
pub fn parse_pair(text: &str) -> Result<(String, String), Invalid> {
    let (key, value) = text.split_once('=').ok_or_else(|| Invalid("expected KEY=VALUE".into()))?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// A duration at a glance: `80ms`, `3.2s`, `5m 10s`.
pub fn span(duration: Duration) -> String {
    match time::millis(duration) {
        ms @ ..1000 => format!("{ms}ms"),
        ms @ ..60_000 => format!("{}s", (ms / 100) as f64 / 10.0),
        _ => {
            let exact = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
            Vec::from_iter(exact.split(' ').take(2)).join(" ")
        }
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A command as a shell would need it typed.
pub fn quoted(command: &[String]) -> String {
    let is_plain = |word: &str| {
        !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "-_./:=,+@%".contains(letter))
    };
    let quote =
        |word: &String| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) };
    Vec::from_iter(command.iter().map(quote)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_durations_read_as_people_type_them() {
        for (text, bytes) in [("4GiB", 4 << 30), ("4gi", 4 << 30), ("4G", 4_000_000_000), (" 1.5 mb\r", 1_500_000)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for (text, ms) in [("100MS", 100), ("5M", 300_000), ("1.5s", 1500), ("1m 30s\r", 90_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        assert_eq!(["0", "4096B", "1073741824"].map(parse_size), [0, 4096, 1 << 30].map(Ok));
        assert!(parse_size("4096").is_err() && parse_size("1.5").is_err());
        assert!(parse_duration("10").is_err() && parse_size("-1G").is_err() && parse_period("0s").is_err());
    }

    #[test]
    fn terminal_commands_are_shown_not_obeyed() {
        assert_eq!(printable("é\x1b[2J\n\u{202e}"), "é\\u{1b}[2J\\n\\u{202e}");
    }
}
