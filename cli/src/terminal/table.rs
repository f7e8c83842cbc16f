//! Tables. On a terminal they fit its width. Anywhere else they are whole, for the program that reads them.

use std::io::{self, Write};

use console::{Alignment, Term, measure_text_width, pad_str, truncate_str};
use muster_common::text;

use super::coloured;
use crate::stdio;

const GAP: usize = 2;
/// A GPU's UUID fits. One long name does not push every row's other cells away.
const WIDEST: usize = 40;
/// Spare columns go before others are cut below this.
const READABLE: usize = 20;
const NARROWEST: usize = 4;
const OF_STATES: [&str; 4] = ["STATE", "ROLE", "HEALTH", "RESULT"];

pub struct Table<'a, const N: usize> {
    headings: [&'a str; N],
    spare: &'a [&'a str],
    wraps: bool,
    terminal_width: Option<usize>,
    /// What each column's widest cell so far needs.
    needs: [usize; N],
    /// Settled by the first rows.
    shown: Option<Vec<usize>>,
}

impl<'a, const N: usize> Table<'a, N> {
    pub fn new(headings: [&'a str; N]) -> Self {
        let terminal_width = Term::stdout().size_checked().map(|(_, columns)| columns.into());
        let needs = headings.map(measure_text_width);
        Self { headings, spare: &[], wraps: true, terminal_width, needs, shown: None }
    }

    /// The columns that a narrow terminal does without, the first of them first.
    pub fn sparing(self, spare: &'a [&'a str]) -> Self {
        Self { spare, ..self }
    }

    /// The last column is cut as the others are. Otherwise it wraps, since it explains something.
    pub fn one_line_each(self) -> Self {
        Self { wraps: false, ..self }
    }

    pub fn print(mut self, rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
        stdio::stdout().write_all(self.render(rows, true).as_bytes())
    }

    /// For rows that are too many to hold. Columns widen when they must.
    pub fn print_part(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
        stdio::stdout().write_all(self.render(rows, false).as_bytes())
    }

    fn render(&mut self, rows: impl IntoIterator<Item = [String; N]>, is_whole: bool) -> String {
        let rows = Vec::from_iter(rows.into_iter().map(|row| row.map(|cell| text::printable(&cell))));
        for (column, need) in self.needs.iter_mut().enumerate() {
            *need = rows.iter().map(|row| measure_text_width(&row[column])).fold(*need, usize::max);
        }
        let headings = self.shown.is_none().then(|| self.headings.map(str::to_owned));
        let is_blank =
            |column: usize| is_whole && !rows.is_empty() && rows.iter().all(|row| matches!(&*row[column], "" | "-"));
        let shown = self.shown.take().unwrap_or_else(|| self.choose_columns(is_blank));
        let columns = Vec::from_iter(shown.iter().copied().zip(self.widths(&shown)));
        self.shown = Some(shown);
        headings.iter().chain(&rows).map(|row| self.render_row(row, &columns)).collect()
    }

    fn choose_columns(&self, is_blank: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut shown = Vec::from_iter(0..N);
        let Some(room) = self.terminal_width.filter(|room| span(self.needs) > *room) else { return shown };
        shown.retain(|column| !is_blank(*column));
        for spare in self.spare {
            if span(shown.iter().map(|column| self.needs[*column].min(READABLE))) > room {
                shown.retain(|column| self.headings[*column] != *spare);
            }
        }
        shown
    }

    /// The widest column gives way first.
    fn widths(&self, shown: &[usize]) -> Vec<usize> {
        let needs = shown.iter().map(|column| self.needs[*column]);
        let Some(room) = self.terminal_width else { return needs.collect() };
        let most = |column: &usize| if *column == N - 1 { room } else { WIDEST };
        let mut widths = Vec::from_iter(needs.zip(shown).map(|(need, column)| need.min(most(column))));
        while span(widths.iter().copied()) > room {
            let Some(widest) = widths.iter_mut().rev().max().filter(|width| **width > NARROWEST) else { break };
            *widest -= 1;
        }
        widths
    }

    fn render_row(&self, row: &[String; N], columns: &[(usize, usize)]) -> String {
        let (mut line, mut indent) = (String::new(), 0);
        for &(column, width) in columns {
            let mut cell = row[column].clone();
            if measure_text_width(&cell) > width {
                cell = match self.wraps && column == N - 1 {
                    true => textwrap::wrap(&cell, width).join(&format!("\n{:indent$}", "")),
                    false => truncate_str(&cell, width, "…").into(),
                };
            }
            if OF_STATES.contains(&self.headings[column]) {
                cell = coloured(&cell);
            }
            line += &pad_str(&cell, width + GAP, Alignment::Left, None);
            indent += width + GAP;
        }
        line.trim_end().to_owned() + "\n"
    }
}

fn span(widths: impl IntoIterator<Item = usize>) -> usize {
    widths.into_iter().map(|width| width + GAP).sum::<usize>().saturating_sub(GAP)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(terminal_width: Option<usize>, row: [&str; 5]) -> String {
        let table = Table::new(["ID", "NAME", "EXIT", "OWNER", "DETAILS"]).sparing(&["OWNER"]);
        Table { terminal_width, ..table }.render([row.map(str::to_owned)], true)
    }

    const ROW: [&str; 5] = ["3f2a9c01", "a-name-that-goes-on-and-on", "", "ann", "it lacks the directory /data/run"];

    #[test]
    fn a_pipe_and_a_wide_terminal_get_every_cell_whole() {
        let whole = "\
ID        NAME                        EXIT  OWNER  DETAILS
3f2a9c01  a-name-that-goes-on-and-on        ann    it lacks the directory /data/run
";
        assert_eq!([rendered(None, ROW), rendered(Some(100), ROW)], [whole; 2]);
    }

    #[test]
    fn a_narrow_terminal_loses_blank_and_spare_columns_and_no_word_of_an_explanation() {
        let fitted = "\
ID        NAME                 DETAILS
3f2a9c01  a-name-that-goes-o…  it lacks the
                               directory /data/run
";
        assert_eq!(rendered(Some(50), ROW), fitted);
    }

    #[test]
    fn no_line_is_wider_than_the_terminal_whatever_its_script() {
        for width in 22..120 {
            let table = rendered(Some(width), ["3f2a9c01", &"訓練".repeat(30), "1", "é\x1b[2J", &"長い ".repeat(40)]);
            assert!(table.lines().all(|line| measure_text_width(line) <= width), "{width}:\n{table}");
            assert!(!table.contains('\x1b'));
        }
    }
}
