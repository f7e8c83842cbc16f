//! Checking what a client asks to run.

use muster_common::resources::{CPU, GPU};
use muster_common::{Gpus, Invalid, Resources, Selector, require, text};
use muster_proto::v1::{RunSpec, Strategy};
use prost::Message;

use super::queue::Shape;
use crate::placement::Demand;

const MAX_SPEC_BYTES: usize = 256 << 10;
const MAX_REPLICAS: u32 = 4096;

/// A request that has been checked, with its defaults filled in.
pub struct Spec {
    pub(super) spec: RunSpec,
    pub(super) shape: Shape,
}

impl Spec {
    pub fn parse(mut spec: RunSpec) -> Result<Self, Invalid> {
        require!(spec.encoded_len() <= MAX_SPEC_BYTES, "a command and its environment can have at most 256 KiB");
        require!(spec.command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        let texts = || spec.command.iter().chain(spec.env.keys()).chain(spec.env.values()).chain([&spec.cwd]);
        require!(texts().all(|text| !text.contains('\0')), "a command and its environment cannot hold a NUL");
        let is_variable = |name: &String| !name.is_empty() && !name.contains('=');
        require!(spec.env.keys().all(is_variable), "the name of an environment variable cannot be empty or hold `=`");
        if !spec.name.is_empty() {
            text::check_name("a run's name", &spec.name)?;
        }
        let replicas = spec.replicas.unwrap_or(1);
        require!((1..=MAX_REPLICAS).contains(&replicas), "a run has from 1 to {MAX_REPLICAS} replicas, not {replicas}");
        require!(Strategy::try_from(spec.strategy).is_ok(), "there is no strategy {}", spec.strategy);
        if spec.strategy() == Strategy::Unspecified {
            spec.set_strategy(Strategy::Pack);
        }

        spec.resources.entry(CPU.into()).or_insert(1.0);
        let demand =
            Demand { resources: Resources::parse(spec.resources.clone())?, selector: Selector::parse(&spec.labels)? };
        Gpus::check_demand(demand.resources.get(GPU))?;
        Ok(Self { shape: Shape { demand, replicas: replicas as usize, strategy: spec.strategy() }, spec })
    }
}
