//! Pull or push. The GCS decides, and nodes follow the highest generation that they have been told of.

use std::sync::Arc;

use muster_common::time;
use muster_proto::Word;
use muster_proto::v1::event::Change;
use muster_proto::v1::*;
use tonic::Status;

use super::Dispatcher;
use crate::nodes::poller::Policy;
use crate::store::{Contents, META, Write};
use crate::{Core, Settings};

const REPORTING_KEY: &str = "reporting";

pub(super) fn at_start(core: &Core, settings: &Settings, policy: &Policy, contents: &Contents) -> Reporting {
    let stored = contents.text(META, REPORTING_KEY).and_then(ReportingMode::from_str_name);
    let mode = settings.resource_reporting.map(Into::into).or(stored).unwrap_or(ReportingMode::Pull);
    // A flag overrides a stored switch for good, so that dropping the flag later means the default.
    if settings.resource_reporting.is_some() {
        core.journal.submit(vec![Write::delete(META, REPORTING_KEY)], || ());
    }
    Reporting {
        mode: mode.into(),
        generation: core.epoch,
        period_ms: time::millis(policy.period),
        idle_period_ms: time::millis(policy.idle_period),
    }
}

impl Dispatcher {
    pub fn reporting(&self) -> Reporting {
        *self.reporting.lock()
    }

    pub async fn switch_reporting(self: Arc<Self>, mode: ReportingMode) -> Result<(), Status> {
        let journal = self.core.journal.clone();
        journal.admit(0).await?;
        let is_switch = self.reporting().mode() != mode;
        let event = is_switch.then(|| Change::Reporting(SwitchReportingRequest { mode: mode.into() }).into());
        let write = Write::put(META, REPORTING_KEY, mode.as_str_name());
        journal.submit_announcing(vec![write], Vec::from_iter(event), move |event| {
            let mut reporting = self.reporting.lock();
            if reporting.mode() != mode {
                *reporting = Reporting { mode: mode.into(), generation: reporting.generation + 1, ..*reporting };
                drop(reporting);
                tracing::info!(mode = mode.word(), "switched resource reporting");
                for link in &self.links {
                    self.core.poller.poke(link.node);
                }
            }
            self.core.events.publish(event);
        });
        journal.flush().await
    }
}
