//! `muster ui`.

use std::io::IsTerminal;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use muster_common::files;
use muster_common::text::parse_period;
use muster_common::time::millis;
use muster_proto::v1::{CreatePageKeyRequest, GetStatusRequest, RunRef, cluster, runs, tokens};

use super::format::Receipt;
use crate::client::Client;
use crate::terminal;

/// Print a link that signs you in to the console, and on a desktop open it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster ui\n  muster ui 3f2a\n  muster ui --valid-for 7d")]
pub struct Ui {
    /// Open this run's page: an id, the start of it, or a name
    #[arg(value_name = "RUN")]
    run: Option<String>,

    /// How long the link works, up to 30d [default: 12h]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    valid_for: Option<Duration>,

    #[command(flatten)]
    receipt: Receipt,
}

impl Ui {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let run = match self.run {
            Some(reference) => Some(client.call(runs::GET_RUN, &RunRef::new(reference)).await?.id),
            None => None,
        };
        let link = link(client, self.valid_for, run.as_deref()).await?;
        self.receipt.print(&serde_json::json!({ "link": link }), &link)?;
        let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
        if has_desktop
            && std::io::stdout().is_terminal()
            && !self.receipt.json
            && let Err(error) = open(&link)
        {
            terminal::note(format_args!("muster: open the link yourself, since {error:#}"));
        }
        Ok(())
    }
}

pub async fn link(client: &Client, valid_for: Option<Duration>, run: Option<&str>) -> anyhow::Result<String> {
    let request = CreatePageKeyRequest { valid_for_ms: valid_for.map_or(0, millis) };
    let key = match client.dialer.token {
        Some(_) => Some(client.call(tokens::CREATE_PAGE_KEY, &request).await?.key),
        None => client.call(cluster::GET_STATUS, &GetStatusRequest {}).await.map(|_| None)?,
    };
    Ok(muster_gcs::sign_in_link(&client.channel.address(), client.dialer.tls.is_some(), key.as_deref(), run))
}

/// Every account can read a browser's arguments, so the link reaches it through a private file.
fn open(link: &str) -> anyhow::Result<()> {
    let path = files::home().join("console.html");
    let page = format!("<!doctype html><meta http-equiv=\"refresh\" content=\"0;url={link}\">\n");
    files::create_private_dir(&files::home())
        .and_then(|()| files::write_private(&path, page.as_bytes()))
        .with_context(|| format!("{} cannot be written", path.display()))?;
    let mut opener = Command::new("xdg-open");
    opener.arg(path).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    opener.spawn().map(drop).context("xdg-open does not start")
}
