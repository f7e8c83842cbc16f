//! A benchmark's result: for each measure, samples of two things side by side, and how they should compare.

use serde::Serialize;

/// What the second column should be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    None,
    TimesLower(f64),
    TimesHigher(f64),
    /// At most this many times the first column.
    Within(f64),
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Serialize)]
struct Row {
    load: String,
    measure: &'static str,
    samples: [Vec<f64>; 2],
    target: Target,
}

#[derive(Default, Serialize)]
pub struct Report {
    columns: [String; 2],
    rows: Vec<Row>,
    pub notes: Vec<String>,
}

impl Report {
    pub(crate) fn name_columns(&mut self, columns: [&str; 2]) {
        self.columns = columns.map(str::to_owned);
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(crate) fn add(&mut self, load: &str, measure: &'static str, column: usize, value: f64, target: Target) {
        let at = self.rows.iter().position(|row| (&*row.load, row.measure) == (load, measure)).unwrap_or_else(|| {
            self.rows.push(Row { load: load.into(), measure, samples: Default::default(), target });
            self.rows.len() - 1
        });
        self.rows[at].samples[column].push(value);
    }

    /// The figures are then a floor on what the server could do, not its ceiling.
    pub(crate) fn note_if_limited(&mut self, load: &str, column: usize, generator_cores: f64) {
        let note =
            format!("{load}, {}: the load generator used a whole core, and was itself a limit.", self.columns[column]);
        if generator_cores > 0.9 && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn headings(&self) -> [&str; 6] {
        ["LOAD", "MEASURE", &self.columns[0], &self.columns[1], "RATIO", "TARGET"]
    }

    /// Medians, with the range where there are several samples.
    pub fn cells(&self) -> impl Iterator<Item = [String; 6]> {
        self.rows.iter().map(|Row { load, measure, samples, target }| {
            let [first, second] = samples.each_ref().map(|samples| quantile(&mut samples.clone(), 0.5));
            let (ratio, goal) = match *target {
                Target::None => (first / second, None),
                Target::TimesLower(times) => {
                    (first / second, Some((format!("{times}× lower"), first / second >= times)))
                }
                Target::TimesHigher(times) => {
                    (second / first, Some((format!("at least {times}×"), second / first >= times)))
                }
                Target::Within(times) => (second / first, Some((format!("within {times}×"), second / first <= times))),
                Target::AtMost(most) => (f64::NAN, Some((format!("at most {most}"), second <= most))),
                Target::AtLeast(least) => (f64::NAN, Some((format!("at least {least}"), second >= least))),
            };
            let ratio = if ratio.is_finite() { format!("{ratio:.2}") } else { String::new() };
            // Without a first column there is nothing to hold the second against.
            let is_absolute = matches!(target, Target::AtMost(_) | Target::AtLeast(_));
            let goal = goal.filter(|_| is_absolute || !samples[0].is_empty());
            let goal = goal.map(|(goal, is_met)| format!("{goal}: {}", if is_met { "met" } else { "MISSED" }));
            [
                load.clone(),
                measure.to_string(),
                spread(&samples[0]),
                spread(&samples[1]),
                ratio,
                goal.unwrap_or_default(),
            ]
        })
    }
}

/// NaN if there are no samples.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let position = (samples.len().max(1) - 1) as f64 * share;
    let around = samples.get(position.floor() as usize).zip(samples.get(position.ceil() as usize));
    around.map_or(f64::NAN, |(below, above)| below + (above - below) * position.fract())
}

fn spread(samples: &[f64]) -> String {
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| {
        let value = quantile(&mut samples.to_vec(), share);
        format!("{value:.*}", [100.0, 10.0, 1.0].iter().filter(|bound| value < **bound).count())
    });
    match samples.len() {
        0 => "-".into(),
        1 => median,
        _ => format!("{median} ({least}–{most})"),
    }
}
