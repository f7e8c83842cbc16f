//! Slurm's ways of writing a value.

use anyhow::{Context, ensure};

pub fn count(text: &str) -> anyhow::Result<u32> {
    text.parse().ok().filter(|count| (1..=1 << 20).contains(count)).context("expected one whole number, from 1")
}

/// In MiB, rounded up.
pub fn memory(text: &str) -> anyhow::Result<u64> {
    let (digits, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let kibibytes = match unit.to_ascii_uppercase().as_str() {
        "K" | "KB" => Some(1),
        "" | "M" | "MB" => Some(1 << 10),
        "G" | "GB" => Some(1 << 20),
        "T" | "TB" => Some(1 << 30),
        _ => None,
    };
    let size = digits.parse::<u32>().ok().zip(kibibytes).map(|(number, unit)| u64::from(number) * unit);
    let size = size.context("expected a size such as 4000, 500M or 16G")?;
    ensure!(size > 0, "Muster cannot ask for all of a node's memory: write the size, or leave it out for no limit");
    Ok(size.div_ceil(1 << 10))
}

/// Rounded up, as Slurm does. `None` is no limit.
pub fn minutes(text: &str) -> anyhow::Result<Option<u64>> {
    if ["unlimited", "infinite", "-1"].contains(&text.to_ascii_lowercase().as_str()) {
        return Ok(None);
    }
    let number = |part: &str| part.parse::<u32>().ok().map(u64::from);
    let clock = |text: &str| text.split(':').map(number).collect::<Option<Vec<_>>>();
    let seconds = || match text.split_once('-') {
        Some((days, rest)) => {
            let parts = if rest.is_empty() { Vec::new() } else { clock(rest).filter(|parts| parts.len() <= 3)? };
            Some(number(days)? * 86400 + parts.iter().zip([3600, 60, 1]).map(|(part, unit)| part * unit).sum::<u64>())
        }
        None => match clock(text)?[..] {
            [minutes] => Some(minutes * 60),
            [minutes, seconds] => Some(minutes * 60 + seconds),
            [hours, minutes, seconds] => Some(hours * 3600 + minutes * 60 + seconds),
            _ => None,
        },
    };
    let seconds = seconds().context("expected a time such as 30, 4:00:00 or 2-12")?;
    Ok((seconds > 0).then(|| seconds.div_ceil(60)))
}

pub fn gpus(text: &str) -> anyhow::Result<u32> {
    let (model, number) = text.rsplit_once(':').unwrap_or((text, "1"));
    text.parse().ok().with_context(|| {
        format!("leave the model {model} out, ask for {number}, and choose nodes with `#MUSTER --label`")
    })
}

/// The lowest index, the highest, and how many there are. `None` for what the GCS will refuse.
pub fn extent(indexes: &str) -> Option<(u32, u32, u64)> {
    let mut ranges = indexes.split(',').map(|part| {
        let (range, step) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u32>().ok());
        let steps = last?.checked_sub(first?)?.checked_div(step?)?;
        Some((first?, first? + steps * step?, u64::from(steps) + 1))
    });
    ranges.try_fold((u32::MAX, 0, 0), |(lowest, highest, count), range| {
        range.map(|(first, last, more)| (lowest.min(first), highest.max(last), count + more))
    })
}
