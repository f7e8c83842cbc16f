//! `muster ui`.

use std::time::Duration;

use muster_common::text::parse_period;
use muster_common::time::millis;
use muster_proto::v1::{CreatePageKeyRequest, GetStatusRequest, cluster, tokens};

use crate::client::Client;
use crate::terminal;

/// Print a link that opens on the status page what you may read
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  muster ui\n  muster ui --valid-for 7d")]
pub struct Ui {
    /// How long the link works, up to 30d [default: 12h]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    valid_for: Option<Duration>,
}

impl Ui {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        Ok(terminal::line(link(client, self.valid_for).await?)?)
    }
}

pub async fn link(client: &Client, valid_for: Option<Duration>) -> anyhow::Result<String> {
    let request = CreatePageKeyRequest { valid_for_ms: valid_for.map_or(0, millis) };
    let key = match client.dialer.token {
        Some(_) => Some(client.call(tokens::CREATE_PAGE_KEY, &request).await?.key),
        None => client.call(cluster::GET_STATUS, &GetStatusRequest {}).await.map(|_| None)?,
    };
    Ok(muster_gcs::sign_in_link(&client.channel.address(), client.dialer.tls.is_some(), key.as_deref()))
}
