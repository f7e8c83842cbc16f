//! Calling the GCS from the command line, with failures put in a user's words.

use std::time::Duration;

use anyhow::{anyhow, bail};
use muster_common::discovery::{Discovery, is_default_gcs};
use muster_common::rpc::{self, Channel, Dialer, LARGEST_MESSAGE, REALM_HEADER, Replies};
use muster_common::{Addresses, Token};
use muster_proto::Method;
use muster_proto::v1::{GetStatusRequest, cluster, runs};
use muster_ray::running::RunningGcs;
use prost::Message;
use tokio::time::Instant;
use tonic::{Code, Status};

/// Longer than the GCS waits for its store, so that its own explanation arrives.
const DEADLINE: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Client {
    pub dialer: Dialer,
    pub channel: Channel,
    /// The GCS takes no token, and so has proved nothing.
    is_open_to_all: bool,
}

impl Client {
    pub async fn new(discovery: &Discovery) -> anyhow::Result<Self> {
        let (address, dialer) = discovery.find(LARGEST_MESSAGE)?;
        let client = Self::at(address, dialer);
        if discovery.gcs.is_none()
            && client.channel.open().await.is_err_and(|status| rpc::was_refused(&status))
            && let Some(of_ray) = Self::of_local_ray()?
        {
            return Ok(of_ray);
        }
        if discovery.security.names_a_token() {
            return Ok(client);
        }
        // A token that was only found lying about may be another cluster's, and this GCS one that Ray started.
        let ray_token = Token::of_ray(|name| std::env::var(name).ok()).ok().flatten();
        let trial = match ray_token {
            Some(_) => client.probe().await,
            None => client.channel.open().await,
        };
        match trial {
            Ok(()) => Ok(client),
            Err(status) if status.code() == Code::Unauthenticated => Ok(client.adapt_to_ray(ray_token).await),
            Err(status) => Err(client.failure(status)),
        }
    }

    fn of_local_ray() -> anyhow::Result<Option<Self>> {
        let (address, dialer) = match &RunningGcs::all()[..] {
            [] => return Ok(None),
            [only] if only.is_muster => (only.address.clone(), only.dialer()?),
            [only] => bail!("the Ray cluster at {} runs Ray's own GCS: see `muster ray status`", only.address),
            [one, other, ..] => bail!("Ray runs here at {} and at {}: choose with --gcs", one.address, other.address),
        };
        Ok(Some(Self { is_open_to_all: dialer.token.is_none(), ..Self::at(address.into(), dialer) }))
    }

    /// Unchanged, unless the GCS says that it wants Ray's token, which it must then prove that it holds, or wants none.
    async fn adapt_to_ray(self, ray_token: Option<Token>) -> Self {
        let with = |token| Self::at(self.channel.addresses().clone(), Dialer { token, ..self.dialer.clone() });
        let anonymous = with(None);
        match anonymous.probe().await {
            Ok(()) => Self { is_open_to_all: true, ..anonymous },
            Err(status) if status.metadata().contains_key(REALM_HEADER) && ray_token.is_some() => with(ray_token),
            Err(_) => self,
        }
    }

    async fn probe(&self) -> Result<(), Status> {
        self.try_call(cluster::GET_STATUS, &GetStatusRequest {}).await.map(drop)
    }

    /// Comes before a request with a field that release 0.2.0 lacks, and would pass over without a word.
    pub async fn require_0_3(&self) -> anyhow::Result<()> {
        let version = self.call(cluster::GET_STATUS, &GetStatusRequest {}).await?.version;
        let is_older = version.starts_with("0.1.") || version.starts_with("0.2.");
        anyhow::ensure!(
            !is_older,
            "that needs release 0.3.0, and the GCS that leads has {version}: finish the upgrade"
        );
        Ok(())
    }

    /// A client with a connection of its own.
    pub fn apart(&self) -> Self {
        Self { channel: self.dialer.channel(self.channel.addresses().clone()), ..self.clone() }
    }

    pub fn at(addresses: Addresses, dialer: Dialer) -> Self {
        Self { channel: dialer.channel(addresses), dialer, is_open_to_all: false }
    }

    pub async fn call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> anyhow::Result<Out> {
        self.try_call(method, request).await.map_err(|status| self.failure(status))
    }

    pub async fn try_call<In: Message, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Out, Status> {
        if self.is_open_to_all && [runs::SUBMIT_RUN.path, runs::RERUN.path].contains(&method.path) {
            // It would refuse, and whoever else may have taken its port must not be sent a command's variables.
            return Err(Status::permission_denied("Ray's authentication is disabled, so this GCS runs no commands"));
        }
        self.across_failover(request, || self.channel.call_patiently(DEADLINE, method, request)).await
    }

    pub async fn stream<In: Message, Out>(
        &self,
        method: Method<In, Out>,
        request: &In,
    ) -> Result<Replies<Out>, Status> {
        let open = || async {
            let opened = tokio::time::timeout(DEADLINE, self.channel.stream(method, request)).await;
            opened.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer in time")))
        };
        self.across_failover(request, open).await
    }

    /// Repeats a call that a change of leader has cut off. The API makes that safe.
    async fn across_failover<T, F>(&self, request: &impl Message, call: impl Fn() -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let deadline = Instant::now() + DEADLINE + rpc::transfer_time(request.encoded_len());
        let mut is_failing_over = false;
        loop {
            let status = match call().await {
                Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => status,
                outcome => return outcome,
            };
            // A leader that has been deposed is away for a moment, while it starts again as a follower.
            is_failing_over |= rpc::is_failover(&status);
            let has_others = self.channel.addresses().len() > 1 && !rpc::was_refused(&status);
            let is_final = rpc::is_explained(&status) && !rpc::is_failover(&status);
            if is_final || !(is_failing_over || has_others) {
                return Err(status);
            }
            tokio::time::sleep(RETRY / 10).await;
        }
    }

    /// For work that outlasts a restart of the GCS: pauses if the failure may pass, and returns it if not.
    pub async fn ride_out(&self, status: Status) -> anyhow::Result<()> {
        // A proxy, or a connection that breaks, may give any of these.
        if !matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown) {
            return Err(self.failure(status));
        }
        tokio::time::sleep(RETRY).await;
        Ok(())
    }

    pub fn failure(&self, status: Status) -> anyhow::Error {
        let gcs = self.channel.addresses();
        let cause = status.message();
        match status.code() {
            _ if rpc::was_refused(&status) && is_default_gcs(gcs) => {
                anyhow!("there is no GCS at {gcs}: start one with `muster up`, or pass --gcs")
            }
            _ if rpc::was_refused(&status) => {
                anyhow!(
                    "there is no GCS at {gcs}: check --gcs, MUSTER_GCS or ~/.muster/config.toml, and that the GCS there is running"
                )
            }
            Code::Unauthenticated if self.dialer.token.is_none() => {
                anyhow!(
                    "the GCS at {gcs} needs its token: put it in ~/.muster/token, set MUSTER_TOKEN, or pass --token-file"
                )
            }
            Code::Unauthenticated if self.dialer.token.as_ref().is_some_and(Token::is_named) => {
                anyhow!("the GCS at {gcs} refused the token: it has been revoked, or is of another cluster")
            }
            Code::Unauthenticated => {
                anyhow!(
                    "the GCS at {gcs} refused the token: put this cluster's in MUSTER_TOKEN, --token-file or ~/.muster/token, which count in that order"
                )
            }
            Code::Unimplemented => anyhow!(
                "what listens at {gcs} is not Muster's GCS, or is of an older release: check --gcs, and `muster status`"
            ),
            Code::Unavailable if rpc::is_explained(&status) => anyhow!("{cause}"),
            Code::Unavailable | Code::DeadlineExceeded => {
                let hint = self.channel.tls_hint(&status);
                anyhow!("cannot reach the GCS at {gcs}: {cause}; check --gcs, and that it is running{hint}")
            }
            _ => anyhow!("{cause}"),
        }
    }
}
