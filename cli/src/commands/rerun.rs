//! `muster rerun`.

use muster_common::RunId;
use muster_proto::v1::{RerunRequest, runs};

use super::run::{explain_submission, login_name, parse_variable};
use crate::client::Client;
use crate::terminal::line;

const HELP: &str = "\
Examples:
  muster rerun 3f2a
  muster rerun sweep --failed --env API_KEY=secret

The values of a run's variables are erased when it ends. If any is needed, the refusal names it.";

/// Start a new run from an old one's record, and print its id
#[derive(clap::Args)]
#[command(after_help = HELP)]
pub struct Rerun {
    /// A run's id, the start of it, or its name
    id: String,

    /// Only the tasks that did not succeed
    #[arg(long)]
    failed: bool,

    /// Set a variable, or pass one on from here if there is no `=`; may be repeated
    #[arg(long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,

    /// Wait for this run to succeed, in place of those that the old one waited for; may be repeated
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
}

impl Rerun {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let request = RerunRequest {
            id: self.id,
            new_id: RunId::random().to_string(),
            failed_only: self.failed,
            env: self.env.into_iter().collect(),
            after: self.after,
            owner: login_name(),
        };
        let run = client.try_call(runs::RERUN, &request).await;
        Ok(line(run.map_err(|status| explain_submission(client, status, &request.new_id))?.id)?)
    }
}
