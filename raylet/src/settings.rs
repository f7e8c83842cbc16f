//! The raylet's flags, and what they make of the machine that was detected.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use itertools::Itertools;
use muster_common::files::{self, DataDir};
use muster_common::resources::{self, CPU, GPU, MEMORY};
use muster_common::text::{self, parse_duration, parse_pair, parse_size};
use muster_common::{Address, Gpus, Labels, Quantity, Resources, labels, process};
use muster_proto::v1::Gpu;

use crate::cgroups::Parent;
use crate::claims::Claim;
use crate::detect::{Device, Hardware, Meter};
use crate::ledger::Ledger;
use crate::shim::account::Account;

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

    /// Where commands' output is kept; a raylet that starts there takes over those that still run [default: the first free ~/.muster/raylet-HOST-N]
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

    /// The time between SIGTERM and SIGKILL, for a command that has no --grace of its own
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    pub stop_grace: Duration,

    /// How much of the end of a command's stdout is kept, and as much of its stderr [default: all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_run_output: Option<u64>,

    /// How much output is kept in all; that of the oldest finished commands goes first [default: a tenth of the disk]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_output: Option<u64>,

    /// Give commands no cgroups, so that --memory is no limit
    #[arg(long)]
    pub no_cgroups: bool,

    /// Run every owner's commands as this one account [default: each as its owner's]
    #[arg(long, value_name = "ACCOUNT")]
    pub run_as: Option<String>,

    /// A shell command; while it fails, the node takes no work and shows its last line
    #[arg(long, value_name = "COMMAND")]
    pub health_check: Option<String>,

    /// How often the health check runs, which is also how long it may take
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = text::parse_period)]
    pub health_check_period: Duration,
}

/// What a node brings to the cluster.
#[derive(Clone)]
pub struct Offer {
    pub name: String,
    pub total: Resources,
    pub labels: Labels,
    /// Whole cards first, and then slices.
    pub gpus: Vec<Device>,
    pub meter: Meter,
    /// Keeps other raylets on this machine from offering the same GPUs.
    pub claims: Arc<Vec<Claim>>,
}

impl Offer {
    pub fn ledger(&self) -> Ledger {
        let describe = |(index, Device { name, uuid, is_slice, card }): (u32, &Device)| match card {
            Some(card) => Gpu {
                index,
                name: name.clone(),
                uuid: uuid.clone(),
                model: card.model.clone(),
                memory_total: if *is_slice { 0 } else { card.memory },
                island: card.island,
                ..Gpu::default()
            },
            None => Gpu { index, name: name.clone(), ..Gpu::default() },
        };
        let slices = self.gpus.iter().filter(|gpu| gpu.is_slice).count();
        Ledger::new(self.total.clone(), self.labels.clone())
            .with_gpus((0..).zip(&self.gpus).map(describe).collect(), slices)
    }
}

impl Settings {
    /// The resources that flags set.
    pub fn overrides(&self) -> impl Iterator<Item = (&str, Quantity)> {
        let built_in = [(CPU, self.cpus), (MEMORY, self.memory), (GPU, self.gpus)];
        let custom = self.resource.iter().map(|(name, quantity)| (name.as_str(), *quantity));
        custom.chain(built_in.into_iter().filter_map(|(name, quantity)| Some((name, quantity?))))
    }

    pub fn offer(&self, machine: &Hardware) -> anyhow::Result<Offer> {
        text::check_distinct("the resource", self.overrides().map(|(name, _)| name))?;
        text::check_distinct("the label", self.label.iter().map(|(key, _)| key.as_str()))?;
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
        let (gpus, claims) = self.choose_gpus(machine, gpus.as_f64() as usize);
        total.set(GPU, Quantity::whole(gpus.len() as u64));
        let name = self.name.clone().unwrap_or_else(process::host_name);
        // Only where all devices are alike, or a run that chose the node by them might get another.
        let of_gpus = gpus.iter().map(|gpu| Some(gpu.card.as_ref()?.labels())).all_equal_value().ok().flatten();
        let of_gpus = of_gpus.into_iter().flatten().map(|(key, value)| (key.into(), value));
        let labels = Labels::from_iter(of_gpus.chain(self.label.clone()));
        self.check_run_as()?;
        text::check_name("--name", &name)?;
        labels::check(&labels)?;
        let total = Resources::parse(total.to_map())?;
        Ok(Offer { name, total, labels, gpus, meter: machine.meter.clone(), claims: claims.into() })
    }

    fn check_run_as(&self) -> anyhow::Result<()> {
        let Some(name) = &self.run_as else { return Ok(()) };
        let (own, shown) = (rustix::process::geteuid(), text::excerpt(name));
        let account = Account::look_up(name)?.with_context(|| format!("--run-as: there is no account {shown}"))?;
        ensure!(
            own.is_root() || account.uid == own,
            "--run-as: only root can run commands as another account, {shown}"
        );
        Ok(())
    }

    /// Those that another raylet offers are left out, unless a flag asks for more than the rest.
    fn choose_gpus(&self, machine: &Hardware, count: usize) -> (Vec<Device>, Vec<Claim>) {
        machine.gpus.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
        let (mut chosen, mut claims, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        for gpu in &machine.gpus.found {
            if chosen.len() == count {
                break;
            }
            match Claim::try_new(&format!("gpu/{}", gpu.uuid)) {
                Some(claim) => {
                    chosen.push(gpu.clone());
                    claims.push(claim);
                }
                None => taken.push(gpu.clone()),
            }
        }
        let is_set_by_flag = self.overrides().any(|(name, _)| name == GPU);
        let missing = count - chosen.len();
        for gpu in taken.iter().take(missing) {
            let outcome = if is_set_by_flag { "the two will share it" } else { "it is left out" };
            tracing::warn!("another raylet on this machine offers GPU {}, so {outcome}", gpu.name);
        }
        if is_set_by_flag {
            let unseen = machine.gpus.spare_names().map(Device::declared);
            chosen.extend(taken.into_iter().chain(unseen).take(missing));
        }
        chosen.sort_by_key(|gpu| gpu.is_slice);
        (chosen, claims)
    }

    /// The version of the cgroups that commands would get, or why they would get none. It changes nothing.
    pub fn probe_cgroups(&self) -> Result<&'static str, String> {
        self.cgroups(|| Parent::find().map_err(|error| format!("{error:#}"))).map(|parent| parent.version())
    }

    pub(crate) fn cgroups(&self, find: impl FnOnce() -> Result<Parent, String>) -> Result<Parent, String> {
        if self.no_cgroups { Err("--no-cgroups is set".into()) } else { find() }
    }

    pub(crate) fn lock_data_dir(&self) -> anyhow::Result<DataDir> {
        if let Some(path) = &self.data_dir {
            return DataDir::lock(path);
        }
        // Machines often share a home.
        let host = process::host_name().replace('/', "_");
        let candidates = (1..).map(|number| DataDir::try_lock(&files::home().join(format!("raylet-{host}-{number}"))));
        candidates.filter_map(Result::transpose).next().expect("the numbers do not end")
    }
}
