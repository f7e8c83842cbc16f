//! A batch script's text, and the directives at its top.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use muster_common::text;

/// It travels as one variable, of which Linux allows 128 KiB.
const MAX_BYTES: usize = 120 << 10;
const MARKS: [&str; 2] = ["#MUSTER", "#SBATCH"];
const PREFIXES: [&str; 8] = ["time", "exec", "env", "nohup", "if", "then", "else", "do"];
/// As text that is pasted from a web page has.
const NO_BREAK_SPACE: char = '\u{a0}';

pub struct Directive {
    /// Counts from 1.
    pub line: usize,
    pub words: Vec<String>,
}

pub struct Script {
    pub name: String,
    pub text: String,
    /// The program of the `#!` line, and its one argument if it has any.
    pub interpreter: Vec<String>,
    pub muster: Vec<Directive>,
    pub sbatch: Vec<Directive>,
    /// The first line that looks like a directive and is none.
    misplaced: Option<usize>,
}

impl Script {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let bytes = start_of(path)?;
        ensure!(bytes.len() <= MAX_BYTES, "it is larger than {}", text::size(MAX_BYTES as u64));
        ensure!(!bytes.contains(&0), "it is not text; for a program, use `muster run --detach`");
        let text = String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            anyhow!("line {} is not in UTF-8: convert it, as with iconv", before.split(|byte| *byte == b'\n').count())
        })?;
        Self::parse(&path.file_name().unwrap_or_default().to_string_lossy(), text)
    }

    pub fn parse(name: &str, text: String) -> anyhow::Result<Self> {
        ensure!(!text.contains("\r\n"), "its lines end in CRLF: convert it, as with dos2unix");
        ensure!(!text.starts_with('\u{feff}'), "it starts with a byte order mark: remove that, as with dos2unix");
        ensure!(text.contains('\n') || !text.contains('\r'), "its lines end in CR: convert it, as with mac2unix");
        let first = text.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
        let first = first.filter(|it| !it.is_empty()).context("its first line must be like #!/bin/bash")?;
        let interpreter = first.splitn(2, [' ', '\t']).map(|word| word.trim().to_owned()).collect();
        let (mut muster, mut sbatch, mut misplaced, mut is_top) = (Vec::new(), Vec::new(), None, true);
        for (line, content) in (1..).zip(text.lines()) {
            is_top &= is_comment_or_blank(content);
            match directive(content).filter(|_| is_top) {
                Some((mark, rest)) => {
                    ensure!(!rest.contains(NO_BREAK_SPACE), "line {line} has a no-break space: type a plain one");
                    let words = shlex::split(rest).with_context(|| format!("line {line}: a quote is not closed"))?;
                    if mark == "#MUSTER" { &mut muster } else { &mut sbatch }.push(Directive { line, words });
                }
                None if directive(content.trim_start()).is_some() => misplaced = misplaced.or(Some(line)),
                None => {}
            }
        }
        Ok(Self { name: name.into(), text, interpreter, muster, sbatch, misplaced })
    }

    pub fn remark(&self) -> Option<String> {
        self.misplaced.map(|line| format!("line {line} is only a comment, since it is indented or follows a command"))
    }

    /// The number of the first line on which a command starts with this program.
    pub fn line_that_runs(&self, program: &str) -> Option<usize> {
        let is_prefix = |word: &&str| word.contains('=') || PREFIXES.contains(word);
        let starts = |command: &str| command.split_whitespace().find(|word| !is_prefix(word)) == Some(program);
        // What follows a quote or a `#` may be only text.
        let runs =
            |line: &str| line.split(['#', '"', '\'']).take(1).flat_map(|it| it.split([';', '&', '|', '('])).any(starts);
        self.text.lines().position(runs).map(|index| index + 1)
    }
}

/// Whether `muster submit` would find any in this file.
pub fn has_directives(path: &Path) -> bool {
    path.is_file()
        && start_of(path).is_ok_and(|bytes| {
            let text = String::from_utf8_lossy(&bytes);
            text.lines().take_while(|line| is_comment_or_blank(line)).any(|line| directive(line).is_some())
        })
}

fn start_of(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_comment_or_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

fn directive(line: &str) -> Option<(&'static str, &str)> {
    let (mark, rest) = MARKS.into_iter().find_map(|mark| Some((mark, line.strip_prefix(mark)?)))?;
    rest.starts_with([' ', '\t', '-', NO_BREAK_SPACE]).then_some((mark, rest))
}
