//! `muster reporting`.

use muster_proto::Word;
use muster_proto::v1::*;

use super::Receipt;
use crate::client::Client;

/// Show how resource reports reach the GCS, or switch the live cluster
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster reporting\n  muster reporting push")]
pub struct Reporting {
    /// Switch to this mode
    #[arg(ignore_case = true)]
    mode: Option<muster_gcs::Mode>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Reporting {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        if let Some(mode) = self.mode {
            client
                .call(cluster::SWITCH_REPORTING, &SwitchReportingRequest { mode: ReportingMode::from(mode).into() })
                .await?;
        }
        let mode = client.call(cluster::GET_STATUS, &GetStatusRequest {}).await?.reporting();
        Ok(self.receipt.print(&SwitchReportingRequest { mode: mode.into() }, mode.word())?)
    }
}
