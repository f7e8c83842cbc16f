//! What a view means for other raylets, and what waiting work says of its raylet's need for views.

use std::collections::BTreeMap;

use muster_common::{Resources, Time};
use muster_gcs::nodes::reports::Report;

use crate::ids::GroupId;

const MOST_SHAPES: usize = 64;

/// A node's view, beside the one that it replaces.
pub struct Change<'a> {
    pub before: &'a Report,
    pub after: &'a Report,
    pub began_draining: bool,
}

impl Change<'_> {
    /// Whether it changes what the node could ever take, bundles aside.
    pub(super) fn is_of_the_machine(&self) -> bool {
        let Self { before, after, began_draining } = self;
        let [old, new] = [before, after].map(|view| view.total.iter().filter(|(name, _)| !is_of_bundles(name)));
        *began_draining || before.labels != after.labels || (self.is_of_totals() && old.ne(new))
    }

    pub(super) fn is_of_totals(&self) -> bool {
        self.before.total != self.after.total
    }
}

/// The shapes of work that has waited lately, and until when each counts. One that finds this full is left out, and
/// raylets then learn where it no longer fits only as they catch up.
#[derive(Default)]
pub(super) struct Shapes(BTreeMap<Resources, Time>);

impl Shapes {
    pub fn note(&mut self, shape: Resources, until: Time) {
        if self.0.len() < MOST_SHAPES || self.0.contains_key(&shape) {
            self.0.insert(shape, until);
        }
    }

    pub fn expire(&mut self, now: Time) {
        self.0.retain(|_, until| *until > now);
    }

    /// Whether one of them has ceased to fit.
    pub fn is_bad_news(&self, Change { before, after, .. }: &Change) -> bool {
        self.0.keys().any(|shape| !after.available.covers(shape) && before.available.covers(shape))
    }
}

/// Whether the work asks for one particular bundle, which `total` has. No other node's view can matter to it.
pub fn is_bound_to(total: &BTreeMap<String, f64>, shape: &BTreeMap<String, f64>) -> bool {
    let names_a_bundle = |name: &str| name.strip_prefix("bundle_group_").is_some_and(|rest| rest.contains('_'));
    shape.keys().any(|name| names_a_bundle(name) && total.contains_key(name))
}

/// Such names are `CPU_group_<group>` and `CPU_group_<index>_<group>`.
fn is_of_bundles(name: &str) -> bool {
    name.rsplit_once('_').is_some_and(|(start, id)| id.len() == 2 * size_of::<GroupId>() && start.contains("_group"))
}
