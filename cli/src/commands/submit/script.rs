//! A batch script's text, and the directives at its top.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use muster_common::text;

/// It travels as one variable, of which Linux allows 128 KiB.
const MAX_BYTES: usize = 120 << 10;
const MARKS: [&str; 2] = ["#MUSTER", "#SBATCH"];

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
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::parse(&name, text.context("it is not text in UTF-8; for a program, use `muster run --detach`")?)
    }

    pub fn parse(name: &str, text: String) -> anyhow::Result<Self> {
        ensure!(!text.contains("\r\n"), "its lines end in CRLF: convert it, as with dos2unix");
        let first = text.lines().next().and_then(|line| line.strip_prefix("#!")).map(str::trim);
        let first = first.filter(|it| !it.is_empty()).context("its first line must be like #!/bin/bash")?;
        let interpreter = first.splitn(2, [' ', '\t']).map(|word| word.trim().to_owned()).collect();
        let (mut muster, mut sbatch, mut misplaced, mut is_top) = (Vec::new(), Vec::new(), None, true);
        for (line, content) in (1..).zip(text.lines()) {
            is_top &= is_comment_or_blank(content);
            match directive(content).filter(|_| is_top) {
                Some((mark, rest)) => {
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

    /// The number of the first line that starts with this program.
    pub fn line_that_runs(&self, program: &str) -> Option<usize> {
        let runs = |line: &str| line.split_whitespace().find(|word| !["time", "exec"].contains(word)) == Some(program);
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
    rest.starts_with([' ', '\t', '-']).then_some((mark, rest))
}
