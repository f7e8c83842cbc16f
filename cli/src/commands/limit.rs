//! `muster limit`.

use std::time::Duration;

use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::settings::{CHANGES, SELECTORS};
use muster_common::{Quantity, text, time};
use muster_proto::v1::{self, ClearLimitRequest, ListLimitsRequest, runs};

use super::{Format, Receipt};
use crate::client::Client;
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  muster limit set --default --gpus 8 --max-time 3d --max-priority 10
  muster limit set ann --gpus 16
  muster limit list
  muster limit clear ann

What an owner's limit leaves out is as in the default. Lowering a limit ends nothing.";

#[derive(clap::Subcommand)]
pub enum Limit {
    /// Set some of an owner's limits, and leave the others
    Set {
        #[command(flatten)]
        whose: Whose,
        #[command(flatten, next_help_heading = CHANGES)]
        values: Values,
        #[command(flatten)]
        receipt: Receipt,
    },
    /// Show the limits that are set
    List(Format),
    /// Remove all of an owner's own limits, or the default
    Clear {
        #[command(flatten)]
        whose: Whose,
        #[command(flatten)]
        receipt: Receipt,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Whose {
    /// Whose limits
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    owner: Option<String>,

    /// Of each owner who has none of their own
    #[arg(long, help_heading = SELECTORS)]
    default: bool,
}

#[derive(clap::Args)]
pub struct Values {
    /// The most CPUs that are held at once, apart from preemptible work
    #[arg(long, value_name = "N")]
    cpus: Option<Quantity>,

    /// Likewise, of memory
    #[arg(long, value_name = "SIZE", value_parser = text::parse_size)]
    memory: Option<u64>,

    /// Likewise, of GPUs
    #[arg(long, value_name = "N")]
    gpus: Option<Quantity>,

    /// The highest --priority; it does not bind admins
    #[arg(long, value_name = "N")]
    max_priority: Option<i32>,

    /// The longest --time-limit
    #[arg(long, value_name = "DURATION", value_parser = text::parse_period)]
    max_time: Option<Duration>,

    /// The time limit of a run that gives none [default: the longest]
    #[arg(long, value_name = "DURATION", value_parser = text::parse_period)]
    default_time: Option<Duration>,

    /// The memory of a run that asks for none
    #[arg(long, value_name = "SIZE", value_parser = text::parse_size)]
    default_memory: Option<u64>,
}

impl Limit {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Set { whose, values, receipt } => {
                let limit = client.call(runs::SET_LIMIT, &values.into_limit(whose)).await?;
                if receipt.json { terminal::json(&limit)? } else { table(&[limit])? }
            }
            Self::List(format) => {
                let limits = client.call(runs::LIST_LIMITS, &ListLimitsRequest {}).await?.limits;
                if format.json { terminal::json(&limits)? } else { table(&limits)? }
            }
            Self::Clear { whose, receipt } => {
                let request = ClearLimitRequest { owner: whose.owner.unwrap_or_default() };
                let limit = client.call(runs::CLEAR_LIMIT, &request).await?;
                receipt.print(&limit, format_args!("Cleared the limits of {}.", name_of(&limit)))?
            }
        }
        Ok(())
    }
}

impl Values {
    fn into_limit(self, whose: Whose) -> v1::Limit {
        let [cpus, gpus] = [self.cpus, self.gpus].map(|most| most.map(Quantity::as_f64));
        let held = [(CPU, cpus), (MEMORY, self.memory.map(|bytes| bytes as f64)), (GPU, gpus)];
        v1::Limit {
            owner: whose.owner.unwrap_or_default(),
            held: held.into_iter().filter_map(|(name, most)| Some((name.into(), most?))).collect(),
            max_priority: self.max_priority,
            max_time_ms: self.max_time.map(time::millis),
            default_time_ms: self.default_time.map(time::millis),
            default_memory: self.default_memory,
        }
    }
}

fn name_of(limit: &v1::Limit) -> String {
    if limit.owner.is_empty() { "(default)".into() } else { limit.owner.clone() }
}

fn table(limits: &[v1::Limit]) -> std::io::Result<()> {
    let row = |limit: &v1::Limit| {
        let held = |name| limit.held.get(name).map(|most| resources::amount(name, *most));
        let span = |ms: Option<u64>| ms.map(|ms| text::span(Duration::from_millis(ms)));
        let cells = [
            Some(name_of(limit)),
            held(CPU),
            held(MEMORY),
            held(GPU),
            limit.max_priority.map(|most| most.to_string()),
            span(limit.max_time_ms),
            span(limit.default_time_ms),
            limit.default_memory.map(text::size),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    let headings = ["OWNER", "CPUS", "MEMORY", "GPUS", "MAX PRIORITY", "MAX TIME", "DEFAULT TIME", "DEFAULT MEMORY"];
    terminal::table(headings, limits.iter().map(row))
}
