//! `muster rerun`.

use muster_common::RunId;
use muster_common::settings::{CHANGES, SELECTORS};
use muster_proto::v1::{RerunRequest, SpecChange, runs};

use super::Receipt;
use super::caller::Variables;
use super::request::Request;
use super::run::explain_submission;
use crate::client::Client;

const HELP: &str = "\
Examples:
  muster rerun 3f2a --memory 16GiB
  muster rerun sweep --failed --env API_KEY=secret

The values of a run's variables are erased when it ends. If any is needed, the refusal names it.";

/// Start a new run from an old one's record, and print its id
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Rerun {
    /// A run's id, the start of it, or its name
    #[arg(value_name = "RUN")]
    id: String,

    /// Only the tasks that have ended without success; `muster logs --merged` prints both runs' output as one
    #[arg(long)]
    failed: bool,

    #[command(flatten)]
    variables: Variables,

    /// Wait for this run to succeed, in place of those that the old one waited for; may be repeated
    #[arg(long, value_name = "RUN")]
    after: Vec<String>,

    /// Likewise, however it ends
    #[arg(long, value_name = "RUN")]
    after_any: Vec<String>,

    /// For admins: run it as this owner's, and not the old one's
    #[arg(long, value_name = "OWNER", help_heading = SELECTORS)]
    owner: Option<String>,

    #[command(flatten, next_help_heading = CHANGES)]
    request: Request,

    #[command(flatten)]
    receipt: Receipt,
}

impl Rerun {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let request = RerunRequest {
            id: self.id,
            new_id: RunId::random().to_string(),
            failed_only: self.failed,
            // A value in the file may not be the one that the old run was given.
            env: self.variables.into_map(|entry| !entry.contains('=') && self.owner.is_none())?,
            after: self.after,
            after_any: self.after_any,
            owner: String::new(),
            on_behalf_of: self.owner.unwrap_or_default(),
            change: Some(self.request.into_change()?),
        };
        let is_changed = |change: &SpecChange| {
            !change.fields.is_empty() || change.values.iter().any(|new| new.resources.len() + new.labels.len() > 0)
        };
        if request.change.iter().any(is_changed) || request.after_any.len() + request.on_behalf_of.len() > 0 {
            client.require_0_3().await?;
        }
        let run = client.try_call(runs::RERUN, &request).await;
        let run = run.map_err(|status| explain_submission(client, status, &request.new_id))?;
        Ok(self.receipt.print(&run, &run.id)?)
    }
}
