//! `--state`, which takes the words that tables show.

use muster_common::settings::SELECTORS;
use muster_proto::v1::{Run, RunState};

const HELD: &str = "held";
const OUT_OF_TOUCH: &str = "out of touch";
pub const WORDS: [&str; 9] =
    ["pending", HELD, "running", "out-of-touch", "succeeded", "failed", "cancelled", "expired", "lost"];

#[derive(Clone, Copy)]
enum Wanted {
    State(RunState),
    /// A run that is pending, or an array that is running.
    Held,
    OutOfTouch,
}

#[derive(clap::Args)]
pub struct States {
    /// Only those that are pending, held, running, out-of-touch, succeeded, failed, cancelled, expired or lost; may be repeated
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = parse, help_heading = SELECTORS)]
    any_of: Vec<Wanted>,
}

impl States {
    pub fn is_given(&self) -> bool {
        !self.any_of.is_empty()
    }

    /// The states to ask the GCS for, among which are all the runs that it [includes](Self::includes).
    pub fn for_listing(&self) -> Vec<RunState> {
        let states = self.any_of.iter().flat_map(|wanted| match wanted {
            Wanted::State(state) => vec![*state],
            Wanted::Held | Wanted::OutOfTouch => vec![RunState::Pending, RunState::Running],
        });
        states.collect()
    }

    pub fn includes(&self, run: &Run) -> bool {
        let is_it = |wanted: &Wanted| match wanted {
            Wanted::State(state) => run.state() == *state,
            Wanted::Held => run.held,
            Wanted::OutOfTouch => !run.out_of_touch.is_empty(),
        };
        !self.is_given() || self.any_of.iter().any(is_it)
    }

    pub fn of_tasks(&self) -> anyhow::Result<Vec<RunState>> {
        let is_of_runs = self.any_of.iter().any(|wanted| !matches!(wanted, Wanted::State(_)));
        anyhow::ensure!(!is_of_runs, "only a whole run is {HELD} or {OUT_OF_TOUCH}; its tasks are pending or running");
        Ok(self.for_listing())
    }
}

fn parse(word: &str) -> Result<Wanted, String> {
    match &*word.trim().to_lowercase().replace("canceled", "cancelled").replace('-', " ") {
        HELD => Ok(Wanted::Held),
        OUT_OF_TOUCH => Ok(Wanted::OutOfTouch),
        word => RunState::from_str_name(&format!("RUN_STATE_{}", word.to_uppercase()))
            .filter(|state| *state != RunState::Unspecified)
            .map(Wanted::State)
            .ok_or_else(|| format!("the states are {}", WORDS.join(", "))),
    }
}
