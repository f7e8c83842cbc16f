//! What tells an array's tasks apart: their indexes, and perhaps a line for each. It never changes.

use std::borrow::Cow;

use anyhow::Context;
use bytes::Bytes;
use itertools::Itertools;
use muster_common::{Invalid, require, text};
use muster_proto::store::ArrayRecord;
use muster_proto::v1::{self, MAX_LINES_BYTES, TaskInput};
use prost::Message;
use roaring::RoaringBitmap;

use crate::store::Format;

const MAX_TASKS: u64 = 20_000_000;
/// Linux takes no longer variable than twice this.
const MAX_LINE_BYTES: usize = 64 << 10;
const LINES_PER_MARK: usize = 64;
const MAX_SUMMARY_BYTES: usize = 200;

/// A task's *position* is its rank among the indexes, from 0.
pub struct Input {
    indexes: RoaringBitmap,
    /// The end of `encoded`. Empty unless the array is of lines. Blank ones do not count.
    lines: Bytes,
    /// If not, the lines go by index, from 1, and some are of no task: format 2 has a rerun so.
    has_line_for_each_position: bool,
    /// Where every [`LINES_PER_MARK`]th line starts.
    marks: Vec<u32>,
    encoded: Bytes,
}

impl Input {
    /// Applies the rules of admission.
    pub fn parse(v1::Array { indexes, lines, .. }: &v1::Array) -> Result<Self, Invalid> {
        if !indexes.is_empty() {
            require!(lines.is_empty(), "an array has indexes or lines, not both");
            return Ok(Self::new(parse_indexes(indexes)?, &[]));
        }
        require!(lines.len() <= MAX_LINES_BYTES, "the lines can have at most {}", text::size(MAX_LINES_BYTES as u64));
        // Lists that were joined with `cat` have a byte order mark at the start of each.
        let lines = if lines.contains('\u{feff}') { Cow::Owned(without_marks(lines)) } else { Cow::Borrowed(&**lines) };
        let lines = lines.as_bytes();
        require!(memchr::memchr(0, lines).is_none(), "the lines hold a NUL: they must be plain text, in UTF-8");
        let mut count = 0;
        for (_, line) in lines_of(lines) {
            count += 1;
            require!(line.len() <= MAX_LINE_BYTES, "the line of task {count} is longer than 64 KiB");
        }
        require!(count > 0, "the array has no tasks: there is no line that is not blank");
        check_count(count)?;
        let mut indexes = RoaringBitmap::new();
        indexes.insert_range(1..=count as u32);
        Ok(Self::new(indexes, lines))
    }

    /// Some of the tasks, with the indexes and lines that they have here.
    pub fn only(&self, indexes: RoaringBitmap, format: Format) -> Self {
        let lines = indexes.iter().filter_map(|index| self.line(index));
        match format {
            // In which only whole files are kept, so that a line's number is its task's index.
            Format::V1 | Format::V2 => Self::new(indexes.clone(), &self.lines),
            _ => Self::new(indexes.clone(), Itertools::intersperse(lines, "\n").collect::<String>().as_bytes()),
        }
    }

    fn new(mut indexes: RoaringBitmap, lines: &[u8]) -> Self {
        indexes.optimize();
        let mut tasks = Vec::new();
        indexes.serialize_into(&mut tasks).expect("a vector takes every write");
        let record = ArrayRecord { tasks: tasks.into(), lines: Bytes::copy_from_slice(lines) };
        Self::decode(record.encode_to_vec().into()).expect("it was just encoded")
    }

    pub fn decode(encoded: Bytes) -> anyhow::Result<Self> {
        let ArrayRecord { tasks, lines } = ArrayRecord::decode(encoded.clone()).context("a stored array is damaged")?;
        let indexes = RoaringBitmap::deserialize_from(&tasks[..]).context("a stored array is damaged")?;
        let mut count = 0;
        let marked = lines_of(&lines).inspect(|_| count += 1).step_by(LINES_PER_MARK);
        let marks = marked.map(|(start, _)| start as u32).collect();
        Ok(Self { has_line_for_each_position: count == indexes.len(), indexes, lines, marks, encoded })
    }

    pub fn encoded(&self) -> Bytes {
        self.encoded.clone()
    }

    pub fn bytes(&self) -> usize {
        self.encoded.len() + self.indexes.serialized_size() + size_of_val(&*self.marks)
    }

    pub fn indexes(&self) -> &RoaringBitmap {
        &self.indexes
    }

    pub fn len(&self) -> u32 {
        self.indexes.len() as u32
    }

    /// Of the task with this index, or else of the next.
    pub fn position_of(&self, index: u32) -> u32 {
        self.indexes.range_cardinality(..index) as u32
    }

    pub fn indexes_from(&self, position: u32) -> impl Iterator<Item = u32> {
        self.indexes.select(position).into_iter().flat_map(|first| self.indexes.range(first..))
    }

    pub fn tasks_from(&self, position: u32) -> impl Iterator<Item = TaskInput> {
        self.indexes_from(position).map(|index| TaskInput { index, line: self.line(index).map(Into::into) })
    }

    pub fn line(&self, index: u32) -> Option<&str> {
        if self.marks.is_empty() {
            return None;
        }
        let number =
            if self.has_line_for_each_position { self.position_of(index) } else { index.checked_sub(1)? } as usize;
        let mark = *self.marks.get(number / LINES_PER_MARK)?;
        let (_, line) = lines_of(&self.lines[mark as usize..]).nth(number % LINES_PER_MARK)?;
        str::from_utf8(line).ok()
    }

    /// The indexes as a user would write them, cut short if they are many.
    pub fn summary(&self) -> String {
        let mut indexes = self.indexes.iter();
        let mut ranges = std::iter::from_fn(|| indexes.next_range()).take(MAX_SUMMARY_BYTES).map(|range| {
            let (first, last) = range.into_inner();
            if first == last { first.to_string() } else { format!("{first}-{last}") }
        });
        shortened(&ranges.join(","))
    }
}

pub fn shortened(indexes: &str) -> String {
    let shown = text::clipped(indexes, MAX_SUMMARY_BYTES);
    if shown.len() < indexes.len() { format!("{shown}…") } else { shown.into() }
}

fn without_marks(lines: &str) -> String {
    lines.split_inclusive(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}')).collect()
}

/// The lines that are not blank, each with where it starts.
fn lines_of(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next_start = 0;
    let lines = memchr::memchr2_iter(b'\n', b'\r', text).chain([text.len()]).map(move |end| {
        let start = std::mem::replace(&mut next_start, end + 1);
        (start, &text[start..end])
    });
    lines.filter(|(_, line)| !line.trim_ascii().is_empty())
}

fn parse_indexes(list: &str) -> Result<RoaringBitmap, Invalid> {
    require!(!list.contains('%'), "an array's indexes take no `%`: limit how many run at once with --max-parallel");
    let ranges = list.split(',').map(parse_range).collect::<Result<Vec<_>, _>>()?;
    check_count(ranges.iter().map(|range| u64::from((range.last - range.first) / range.step) + 1).sum())?;
    let mut indexes = RoaringBitmap::new();
    for Range { first, last, step } in ranges {
        if step == 1 {
            indexes.insert_range(first..=last);
        } else {
            indexes.extend((first..=last).step_by(step as usize));
        }
    }
    Ok(indexes)
}

struct Range {
    first: u32,
    last: u32,
    step: u32,
}

fn parse_range(range: &str) -> Result<Range, Invalid> {
    let shown = text::excerpt(range.trim());
    let number = |digits: &str| {
        let digits = digits.trim();
        let is_number = !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit());
        require!(is_number, "`{shown}` is not a range of indexes, such as 1-1000, 0-90:10 or 1,4,7-9");
        digits.parse::<u32>().map_err(|_| Invalid(format!("`{shown}` goes past the highest index, {}", u32::MAX)))
    };
    let (ends, step) = range.split_once(':').unwrap_or((range, "1"));
    let (first, last) = ends.split_once('-').unwrap_or((ends, ends));
    let (first, last, step) = (number(first)?, number(last)?, number(step)?);
    require!(first <= last, "the range `{shown}` is reversed: write {last}-{first}");
    require!(step > 0, "the range `{shown}` has a step of 0");
    Ok(Range { first, last, step })
}

fn check_count(tasks: u64) -> Result<(), Invalid> {
    require!(tasks <= MAX_TASKS, "an array can have at most {MAX_TASKS} tasks, not {tasks}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(indexes: &str, lines: &str) -> Result<Input, Invalid> {
        Input::parse(&v1::Array { indexes: indexes.into(), lines: lines.into(), max_parallel: 0 })
    }

    #[test]
    fn ranges_read_as_in_slurm() {
        for (typed, meant) in [("1-1000", "1-1000"), (" 9 , 0 - 4:2\r", "0,2,4,9"), ("3,1-5", "1-5"), ("7", "7")] {
            assert_eq!(parse(typed, "").unwrap().summary(), meant);
        }
        for bad in ["5-1", "1-", "-1", "a", "1,,2", "1-5:0", "1-9%2", "1-4294967296", "0-20000000", "1..5", " "] {
            assert!(parse(bad, "").is_err(), "{bad}");
        }
    }

    #[test]
    fn each_task_finds_its_line_however_the_file_was_saved() {
        let lines = Vec::from_iter((1..=200).map(|number| format!(" line é{number}")));
        for ending in ["\n", "\r\n", "\r", "\r\n\u{feff}", "\n \t\n\n"] {
            let all = parse("", &format!("\u{feff}{}", lines.join(ending))).unwrap();
            assert!(all.tasks_from(0).map(|task| task.line.unwrap()).eq(lines.clone()));
            for format in [Format::V2, Format::V3] {
                let some = Input::decode(all.only([64, 65, 200].into(), format).encoded()).unwrap();
                assert!(some.tasks_from(1).map(|task| task.line.unwrap()).eq([" line é65", " line é200"]));
                assert_eq!(some.only([200].into(), Format::V3).line(200), Some(" line é200"));
                assert_eq!(some.encoded().len() < 100, format == Format::V3);
            }
        }
        assert!(parse("", " \r\n\n").is_err() && parse("", "a\0").is_err() && parse("1", "a").is_err());
    }
}
