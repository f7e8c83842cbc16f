//! `muster kv`.

use std::ffi::OsString;
use std::io::{IsTerminal, Read, Write};

use anyhow::ensure;
use bytes::Bytes;
use muster_common::id::Id;
use muster_common::text;
use muster_proto::v1::{CallId, DeleteRequest, GetRequest, ListRequest, MAX_VALUE_BYTES, PutRequest, kv};

use super::{Format, Receipt};
use crate::client::Client;
use crate::stdio;
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  muster kv put model/best run-42
  muster kv put model/weights < weights.bin
  muster kv get model/best
  muster kv ls model/";

const PAGE_SIZE: u32 = 10_000;

#[derive(clap::Subcommand)]
pub enum Kv {
    /// Print a value exactly as it was put; exits with 1 if there is none
    Get {
        key: OsString,
        #[command(flatten)]
        scope: Scope,
    },
    /// Store a value
    Put {
        key: OsString,
        /// [default: read from stdin]
        #[arg(allow_negative_numbers = true)]
        value: Option<OsString>,
        #[command(flatten)]
        scope: Scope,
    },
    /// Delete a key, and print how many went
    Del {
        key: OsString,
        /// Delete every key that starts so
        #[arg(long)]
        prefix: bool,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        receipt: Receipt,
    },
    /// List keys
    Ls {
        #[arg(default_value = "", hide_default_value = true)]
        prefix: OsString,
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(clap::Args)]
pub struct Scope {
    /// As in Ray's internal KV
    #[arg(long, default_value = "", hide_default_value = true)]
    namespace: OsString,
}

fn bytes(argument: OsString) -> Bytes {
    argument.into_encoded_bytes().into()
}

/// It makes this process's one change safe to repeat.
fn only_call() -> Option<CallId> {
    Some(CallId { caller: Id::<16, 'c'>::random().bytes(), number: 1 })
}

impl Kv {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Get { key, scope } => {
                let request = GetRequest { key: bytes(key), namespace: bytes(scope.namespace) };
                let value = client.call(kv::GET, &request).await?.value;
                if std::io::stdout().is_terminal() {
                    String::from_utf8_lossy(&value).lines().try_for_each(terminal::line)?;
                } else {
                    stdio::stdout().write_all(&value)?;
                    stdio::stdout().flush()?;
                }
            }
            Self::Put { key, value, scope } => {
                let value = value.map_or_else(read_value, |value| Ok(bytes(value)))?;
                let request = PutRequest {
                    key: bytes(key),
                    namespace: bytes(scope.namespace),
                    value,
                    if_absent: false,
                    call: only_call(),
                };
                client.call(kv::PUT, &request).await?;
            }
            Self::Del { key, prefix, scope, receipt } => {
                let request =
                    DeleteRequest { key: bytes(key), namespace: bytes(scope.namespace), prefix, call: only_call() };
                let reply = client.call(kv::DELETE, &request).await?;
                receipt.print(&reply, reply.deleted)?;
            }
            Self::Ls { prefix, scope, format } => {
                list(client, bytes(scope.namespace), bytes(prefix), format).await?;
            }
        }
        Ok(())
    }
}

async fn list(client: &Client, namespace: Bytes, prefix: Bytes, format: Format) -> anyhow::Result<()> {
    let mut request = ListRequest { prefix, namespace, page_size: PAGE_SIZE, page_token: Bytes::new() };
    let mut for_json = Vec::new();
    loop {
        let page = client.call(kv::LIST, &request).await?;
        let mut keys = page.keys.iter().map(|key| String::from_utf8_lossy(key).into_owned());
        if format.json {
            for_json.extend(keys);
        } else {
            keys.try_for_each(terminal::line)?;
        }
        if page.next_page_token.is_empty() {
            break;
        }
        request.page_token = page.next_page_token;
    }
    if format.json {
        terminal::json(&for_json)?;
    }
    Ok(())
}

fn read_value() -> anyhow::Result<Bytes> {
    let mut value = Vec::new();
    stdio::stdin().take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut value)?;
    ensure!(
        value.len() <= MAX_VALUE_BYTES,
        "a value can have at most {}; keep larger data in files",
        text::size(MAX_VALUE_BYTES as u64)
    );
    Ok(value.into())
}
