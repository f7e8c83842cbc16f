//! Pull or push. The GCS decides, and nodes follow the highest generation that they have been told of.

use std::sync::Arc;

use muster_common::time;
use muster_proto::Word;
use muster_proto::v1::event::Change;
use muster_proto::v1::*;
use parking_lot::Mutex;
use tonic::Status;

use crate::nodes::poller::Policy;
use crate::store::{Contents, META, Write};
use crate::{Core, Settings};

const REPORTING_KEY: &str = "reporting";

pub struct ReportingSwitch(Mutex<Reporting>);

impl ReportingSwitch {
    pub fn at_start(core: &Core, settings: &Settings, policy: &Policy, contents: &Contents) -> Arc<Self> {
        let stored = contents.text(META, REPORTING_KEY).and_then(ReportingMode::from_str_name);
        let mode = settings.resource_reporting.map(Into::into).or(stored).unwrap_or(ReportingMode::Pull);
        // A flag overrides a stored switch for good, so that dropping the flag later means the default.
        if settings.resource_reporting.is_some() {
            core.journal.submit(vec![Write::delete(META, REPORTING_KEY)], || ());
        }
        Arc::new(Self(Mutex::new(Reporting {
            mode: mode.into(),
            generation: core.epoch,
            period_ms: time::millis(policy.period),
            idle_period_ms: time::millis(policy.idle_period),
        })))
    }

    pub fn current(&self) -> Reporting {
        *self.0.lock()
    }

    /// `tell_nodes` is called once a change of mode is stored.
    pub async fn switch(
        self: Arc<Self>,
        mode: ReportingMode,
        core: &Core,
        tell_nodes: impl FnOnce() + Send + 'static,
    ) -> Result<(), Status> {
        core.journal.admit(0).await?;
        let is_switch = self.current().mode() != mode;
        let event = is_switch.then(|| Change::Reporting(SwitchReportingRequest { mode: mode.into() }).into());
        let (write, events) = (Write::put(META, REPORTING_KEY, mode.as_str_name()), core.events.clone());
        core.journal.submit_announcing(vec![write], Vec::from_iter(event), move |event| {
            let mut reporting = self.0.lock();
            if reporting.mode() != mode {
                *reporting = Reporting { mode: mode.into(), generation: reporting.generation + 1, ..*reporting };
                drop(reporting);
                tracing::info!(mode = mode.word(), "switched resource reporting");
                tell_nodes();
            }
            events.publish(event);
        });
        core.journal.flush().await
    }
}
