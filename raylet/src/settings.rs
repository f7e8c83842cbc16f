//! The raylet's flags, and what they make of the machine that was detected.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use muster_common::files::{self, DataDir};
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::text::{self, parse_duration, parse_pair, parse_size};
use muster_common::{Address, Gpus, Labels, Quantity, Resources, labels, process};

use crate::detect::{Machine, Meter};
use crate::ledger::Ledger;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// The address for gRPC and HTTP [default: a free port on the interface that leads to the GCS]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<Address>,

    /// The host, or host and port, at which the GCS reaches this raylet [default: from --listen]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<String>,

    /// [default: the host's name]
    #[arg(long)]
    pub name: Option<String>,

    /// Where commands' output is kept [default: the first free ~/.muster/raylet-N]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,

    /// CPUs to offer [default: detected]
    #[arg(long, value_name = "N")]
    pub cpus: Option<Quantity>,

    /// Memory to offer [default: detected]
    #[arg(long, value_name = "SIZE", value_parser = resources::parse_memory)]
    pub memory: Option<Quantity>,

    /// GPUs to offer [default: detected]
    #[arg(long, value_name = "N")]
    pub gpus: Option<Quantity>,

    /// A custom resource to offer; may be repeated
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = resources::parse_entry)]
    pub resource: Vec<(String, Quantity)>,

    /// A label for runs to select; may be repeated
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = parse_pair)]
    pub label: Vec<(String, String)>,

    /// The time between SIGTERM and SIGKILL when a command is stopped
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    pub stop_grace: Duration,

    /// How much of the end of a command's stdout is kept, and as much of its stderr
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = parse_size)]
    pub max_run_output: u64,

    /// How much output is kept in all; that of the oldest finished commands goes first
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = parse_size)]
    pub max_output: u64,
}

/// What a node brings to the cluster.
#[derive(Clone)]
pub struct Offer {
    pub name: String,
    pub total: Resources,
    pub labels: Labels,
    /// How each GPU is named in `CUDA_VISIBLE_DEVICES`.
    pub gpus: Vec<String>,
    pub meter: Meter,
}

impl Offer {
    pub fn ledger(&self) -> Ledger {
        Ledger::new(self.total.clone(), self.labels.clone())
    }
}

impl Settings {
    /// The resources that flags set.
    pub fn overrides(&self) -> impl Iterator<Item = (&str, Quantity)> {
        let built_in = [(CPU, self.cpus), (MEMORY, self.memory), (GPU, self.gpus)];
        let custom = self.resource.iter().map(|(name, quantity)| (name.as_str(), *quantity));
        custom.chain(built_in.into_iter().filter_map(|(name, quantity)| Some((name, quantity?))))
    }

    pub fn offer(&self, machine: &Machine) -> anyhow::Result<Offer> {
        let found = machine.total();
        let mut total = found.clone();
        for (name, quantity) in self.overrides() {
            if [CPU, MEMORY, GPU].contains(&name) && quantity > found.get(name) {
                let [offered, found] =
                    [quantity, found.get(name)].map(|amount| resources::amount(name, amount.as_f64()));
                tracing::warn!("offering {offered} {name}, though only {found} was found");
            }
            total.set(name, quantity);
        }
        let gpus = total.get(GPU);
        ensure!(
            gpus.is_whole() && gpus.as_f64() as usize <= Gpus::MAX_DEVICES,
            "--gpus must be a whole number up to {}",
            Gpus::MAX_DEVICES
        );
        let name = self.name.clone().unwrap_or_else(process::host_name);
        let labels = Labels::from_iter(self.label.clone());
        text::check_name("--name", &name)?;
        labels::check(&labels)?;
        let total = Resources::parse(total.to_map())?;
        Ok(Offer {
            name,
            total,
            labels,
            gpus: machine.gpus.names(gpus.as_f64() as usize),
            meter: machine.meter.clone(),
        })
    }

    pub(crate) fn lock_data_dir(&self) -> anyhow::Result<DataDir> {
        if let Some(path) = &self.data_dir {
            return DataDir::lock(path);
        }
        let candidates = (1..).map(|number| DataDir::try_lock(&files::home().join(format!("raylet-{number}"))));
        candidates.filter_map(Result::transpose).next().expect("the numbers do not end")
    }
}
