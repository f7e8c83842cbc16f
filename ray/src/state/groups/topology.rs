//! The label, such as a rack, whose value all of a group's nodes must share.

use bytes::Bytes;
use muster_common::{Invalid, require};
use muster_proto::ray::{PlacementGroupSpec, PlacementStrategy};
use prost::Message;

use crate::ids::NODE_ID_LABEL;

/// The one such label of Ray 2.56, whose records have its bare name where later ones have a map.
pub(super) const GPU_DOMAIN: &str = "ray.io/gpu-domain";

/// An entry of `topology_strategy`.
#[derive(Message)]
pub struct Level {
    #[prost(string, tag = 1)]
    pub label: String,
    #[prost(enumeration = "PlacementStrategy", tag = 2)]
    pub strategy: i32,
}

/// As Ray 2.56 does, for the accelerators that share memory across the machines of a domain.
pub fn infer_gpu_domain(spec: &mut PlacementGroupSpec) {
    let accelerator = spec.bundles.first().and_then(|bundle| bundle.label_selector.get("ray.io/accelerator-type"));
    if accelerator.is_some_and(|kind| kind == "GB200" || kind == "GB300") {
        spec.topology_strategy = vec![GPU_DOMAIN.into()];
    }
}

/// `None` if the group has none.
pub fn label(strategy: &[Bytes]) -> Option<String> {
    levels(strategy).next().map(|level| level.label)
}

pub fn check(strategy: &[Bytes]) -> Result<(), Invalid> {
    let is_read = |entry: &Bytes| entry == GPU_DOMAIN || Level::decode(entry.clone()).is_ok();
    require!(strategy.iter().all(is_read), "the topology strategy cannot be read");
    let is_supported = levels(strategy).count() <= 1
        && levels(strategy).all(|level| level.strategy() == PlacementStrategy::StrictPack);
    require!(is_supported, "a topology strategy can have one label beside the node's, and only STRICT_PACK on it");
    Ok(())
}

/// A strategy for the node's own id only repeats the group's, and is left out.
fn levels(strategy: &[Bytes]) -> impl Iterator<Item = Level> {
    let read = |entry: &Bytes| match entry == GPU_DOMAIN {
        true => Some(Level { label: GPU_DOMAIN.into(), strategy: PlacementStrategy::StrictPack.into() }),
        false => Level::decode(entry.clone()).ok(),
    };
    strategy.iter().filter_map(read).filter(|level| level.label != NODE_ID_LABEL)
}
