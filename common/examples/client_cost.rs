//! What the client on h2 buys over tonic's channel, for a caller that holds many connections, as the poller does.
//!
//!     cargo build --release && cargo run --release -p muster-common --example client_cost target/release/gcs
//!
//! Each client is measured in a process of its own, so that its memory is its own.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use muster_common::process::{Usage, raise_descriptor_limit};
use muster_common::rpc::{Channel, Dialer, Plaintext};
use muster_common::{Address, Token};
use muster_proto::v1::kv_client::KvClient;
use muster_proto::v1::{GetRequest, PutRequest, kv};
use tonic::metadata::AsciiMetadataValue;

const ROUNDS: usize = 3;
const CONNECTIONS: usize = 2000;
const IN_FLIGHT: usize = 100;
const CALLS_EACH: usize = 50;
const DEADLINE: Duration = Duration::from_secs(20);

enum Client {
    H2(Channel),
    Tonic(KvClient<tonic::transport::Channel>, AsciiMetadataValue),
}

impl Client {
    fn new(kind: &str, address: &Address, token: &Token) -> anyhow::Result<Self> {
        if kind == "tonic" {
            let channel = tonic::transport::Endpoint::try_from(format!("http://{address}"))?.connect_lazy();
            return Ok(Self::Tonic(KvClient::new(channel), token.header().as_bytes().try_into()?));
        }
        let plaintext = if kind == "h2-with-proof" { Plaintext::OnLoopback } else { Plaintext::Anywhere };
        let dialer = Dialer { token: Some(token.clone()), plaintext, reply_limit: 1024, ..Dialer::default() };
        Ok(Self::H2(dialer.channel(address.clone())))
    }

    async fn get(&mut self) -> anyhow::Result<()> {
        let request = GetRequest { key: "key".into(), ..GetRequest::default() };
        let reply = match self {
            Self::H2(channel) => channel.call_within(DEADLINE, kv::GET, &request).await?,
            Self::Tonic(client, bearer) => {
                let mut request = tonic::Request::new(request);
                request.metadata_mut().insert("authorization", bearer.clone());
                tokio::time::timeout(DEADLINE, client.get(request)).await??.into_inner()
            }
        };
        ensure!(reply.value == "value", "the answer is wrong");
        Ok(())
    }
}

/// Calls each client `times` over, and returns the microseconds of CPU that a call cost each of `pids`.
async fn call_all(clients: &mut Vec<Vec<Client>>, times: usize, pids: [u32; 2]) -> anyhow::Result<[f64; 2]> {
    let cpu = || pids.map(|pid| Usage::of(pid).unwrap_or_default().cpu);
    let before = cpu();
    let tasks = clients.drain(..).map(|mut share| {
        tokio::spawn(async move {
            for _ in 0..times {
                for client in &mut share {
                    client.get().await?;
                }
            }
            anyhow::Ok(share)
        })
    });
    *clients = try_join_all(tasks).await?.into_iter().collect::<Result<_, _>>()?;
    let after = cpu();
    Ok([0, 1].map(|side| (after[side] - before[side]).as_secs_f64() * 1e6 / (times * CONNECTIONS) as f64))
}

async fn measure(program: &str, kind: &str) -> anyhow::Result<()> {
    let (directory, token) = (tempfile::tempdir()?, Token::random());
    let address = Address::from(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let mut gcs = tokio::process::Command::new(program);
    gcs.env_clear().env("HOME", directory.path()).env("MUSTER_TOKEN", token.secret());
    let gcs = gcs.arg(format!("--listen={address}")).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
    let pids = [std::process::id(), gcs.id().context("the GCS has exited")?];

    let dialer = Dialer {
        token: Some(token.clone()),
        tls: None,
        plaintext: Plaintext::Anywhere,
        reply_limit: 1024,
        ..Dialer::default()
    };
    let put = PutRequest { key: "key".into(), value: "value".into(), ..PutRequest::default() };
    let first_put = async {
        while dialer.channel(address.clone()).call(kv::PUT, &put).await.is_err() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(DEADLINE, first_put).await.context("the GCS does not answer")?;

    let resident_before = Usage::of(pids[0])?.resident_bytes;
    let share = |_| (0..CONNECTIONS / IN_FLIGHT).map(|_| Client::new(kind, &address, &token)).collect();
    let mut clients = (0..IN_FLIGHT).map(share).collect::<Result<_, _>>()?;
    let [first_call, _] = call_all(&mut clients, 1, pids).await?;
    let [call, serving] = call_all(&mut clients, CALLS_EACH, pids).await?;
    let kib = (Usage::of(pids[0])?.resident_bytes - resident_before) as f64 / 1024.0 / CONNECTIONS as f64;
    println!(
        "{kind}: {call:.1} µs a call, {first_call:.0} µs and {kib:.1} KiB a connection; the GCS {serving:.1} µs a call"
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    raise_descriptor_limit();
    let program = std::env::args().nth(1).context("name the gcs binary")?;
    if let Some(kind) = std::env::args().nth(2) {
        return measure(&program, &kind).await;
    }
    for kind in [["tonic", "h2", "h2-with-proof"]; ROUNDS].concat() {
        ensure!(Command::new(std::env::current_exe()?).args([&program, kind]).status()?.success(), "{kind} failed");
    }
    Ok(())
}
