//! Staying with a run until it ends, through retries of the run and restarts of the GCS.

use std::time::Duration;

use anyhow::ensure;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use muster_common::process;
use muster_proto::Word;
use muster_proto::v1::*;
use tokio::task::JoinSet;

use super::arrays::{self, Bar, Counts};
use super::caller;
use super::relay::{Copied, Relay, Selection};
use crate::client::Client;
use crate::terminal::{note, short};

pub const OUR_FAULT: u8 = 125;
pub const TIMED_OUT: u8 = 124;
const CANCELLED: u8 = 130;
/// How often a follower that still lacks a finished run's output looks for the reason.
const REMARK_AFTER: Duration = Duration::from_secs(5);

/// How the following of a run ended.
pub struct Outcome {
    pub run: Run,
    /// Of its last attempt.
    pub output: Copied,
}

pub struct Follower<'a> {
    client: &'a Client,
    run: Run,
    /// `None` if no output is printed.
    output: Option<Selection>,
    /// Whether to say why the run waits, or starts again.
    narrates: bool,
    bar: Option<Bar>,
}

impl<'a> Follower<'a> {
    pub fn new(client: &'a Client, run: Run) -> Self {
        Self { client, run, output: None, narrates: false, bar: None }
    }

    pub fn printing(self, output: Selection) -> Self {
        Self { output: Some(output), narrates: true, ..self }
    }

    pub fn narrating(self) -> Self {
        Self { narrates: true, ..self }
    }

    /// Only an array has any to show.
    pub fn with_progress(self) -> Self {
        Self { bar: Counts::of(&self.run).map(|_| Bar::new()), ..self }
    }

    pub fn quiet(self) -> Self {
        Self { narrates: false, bar: None, ..self }
    }

    /// As the run's submitter: a signal, a reader that goes away, or a failure of `feeding` cancels it. A second
    /// signal stops the waiting.
    pub async fn follow_or_cancel(
        self,
        interrupted: impl Future,
        feeding: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<Outcome> {
        let client = self.client;
        let run = caller::signed(self.run.id.clone());
        let cancel = async || {
            while let Err(status) = client.try_call(runs::CANCEL_RUN, &run).await {
                client.ride_out(status).await?;
            }
            anyhow::Ok(())
        };
        let mut ended = std::pin::pin!(self.follow());
        let failure = tokio::select! {
            result = &mut ended => match result {
                Ok(outcome) => return Ok(outcome),
                Err(error) => Some(error),
            },
            Err(error) = feeding => Some(error),
            _ = interrupted => None,
        };
        let wind_up = async {
            cancel().await?;
            match failure {
                Some(error) => Err(error),
                None => ended.await,
            }
        };
        // A terminal that closes sends several hang-ups, and none of them is a user's impatience.
        let impatience = async { while process::stop_signal().await == libc::SIGHUP {} };
        tokio::select! {
            result = wind_up => result,
            () = impatience => {
                anyhow::bail!("stopped waiting; `muster ps` shows whether run {} has ended", short(&run.id))
            }
        }
    }

    async fn dead_node(&self) -> Option<String> {
        let request = ListNodesRequest { states: vec![NodeState::Dead.into()], ..ListNodesRequest::default() };
        let dead = self.client.try_call(cluster::LIST_NODES, &request).await.ok()?.nodes;
        dead.into_iter().find(|node| self.run.nodes.contains(&node.id)).map(|node| node.name)
    }

    /// Fails, rather than wait without end, if the run is being stopped and a node cannot stop it.
    pub async fn follow(mut self) -> anyhow::Result<Outcome> {
        let mut updates = updates(self.client.clone(), self.run.id.clone());
        // Output has a connection of its own, so that a blocked stdout cannot delay a cancellation.
        let output_client = self.client.apart();
        let mut relays = JoinSet::new();
        let mut relayed_start = None;
        let mut output = Copied::Whole;
        let mut explanations = tokio::time::interval(Duration::from_secs(1));
        if !self.run.tasks.is_empty() {
            // Until its first tasks have started, only those that did not fit beside them would be explained.
            explanations.reset();
        }
        let mut verdict = Verdict::Unspecified;
        loop {
            let state = self.run.state();
            ensure!(!self.run.stuck, "run {} has not ended: {}", short(&self.run.id), self.run.message);
            let start = (!self.run.nodes.is_empty()).then_some(self.run.started_at_ms);
            if let (Some(bar), Some(counts), RunState::Running) = (&self.bar, Counts::of(&self.run), state) {
                bar.show(counts);
            }
            if let Some(selection) = self.output
                && start != relayed_start
            {
                relays = Relay::each_rank(&output_client, &self.run, selection).map(Relay::follow).collect();
                (relayed_start, output) = (start, Copied::Whole);
            }
            tokio::select! {
                Some(copied) = relays.join_next() => output = output.max(copied??),
                update = updates.try_next(), if !state.is_final() => {
                    let run = update?.unwrap_or_default();
                    if self.narrates && run.attempt > self.run.attempt {
                        note(format_args!("muster: {}, so the run starts again (retry {})", why_it_restarts(&run), run.attempt));
                    }
                    if self.narrates && self.run.out_of_touch.is_empty() && !run.out_of_touch.is_empty() {
                        note(format_args!("muster: {}", run.out_of_touch));
                    }
                    self.run = run;
                }
                _ = explanations.tick(), if self.narrates && state == RunState::Pending => {
                    say_why_waiting(self.client, &self.run.id, &mut verdict).await;
                }
                () = tokio::time::sleep(REMARK_AFTER), if self.narrates && state.is_final() && !relays.is_empty() => {
                    if let Some(node) = self.dead_node().await {
                        self.narrates = false;
                        note(format_args!("muster: the rest of the output is on node {node}, which is out of touch"));
                    }
                }
                else => return Ok(Outcome { run: self.run, output }),
            }
        }
    }
}

fn why_it_restarts(run: &Run) -> String {
    match run.earlier_attempts.last() {
        Some(Attempt { message, exit_code: Some(code), .. }) if message.is_empty() => format!("it exited with {code}"),
        Some(attempt) if attempt.cause() != Cause::Lost => attempt.message.clone(),
        Some(attempt) => format!("a node was lost ({})", attempt.message),
        None => "a node was lost".into(),
    }
}

/// The run after each change, without end.
pub fn updates(client: Client, id: String) -> BoxStream<'static, anyhow::Result<Run>> {
    let next = |(client, run, mut open): (Client, RunRef, Option<muster_common::rpc::Replies<Run>>)| async move {
        let mut is_away = false;
        loop {
            let update = async {
                let replies = match &mut open {
                    Some(replies) => replies,
                    None => open.insert(client.stream(runs::FOLLOW_RUN, &run).await?),
                };
                replies.next().await?.ok_or_else(|| tonic::Status::unavailable("the stream ended"))
            };
            match update.await {
                Ok(update) => return Ok(Some((update, (client, run, open)))),
                Err(status) => client.ride_out(status).await?,
            }
            open = None;
            if !std::mem::replace(&mut is_away, true) {
                note("muster: the GCS is away; waiting for it");
            }
        }
    };
    stream::try_unfold((client, RunRef::new(id), None), next).boxed()
}

/// Speaks only when the verdict is not the `last` one.
pub async fn say_why_waiting(client: &Client, id: &str, last: &mut Verdict) {
    let Ok(why) = client.try_call(cluster::EXPLAIN, &ExplainRequest { id: id.into() }).await else { return };
    if matches!(why.verdict(), Verdict::Busy | Verdict::Never)
        && std::mem::replace(last, why.verdict()) != why.verdict()
    {
        note(format_args!("muster: run {} is waiting, since {}", short(id), why.summary));
    }
}

/// Says what the exit code alone does not.
pub fn say_how_it_ended(run: &Run) {
    let (id, state) = (short(&run.id), run.state().word());
    match &*run.message {
        "" if run.exit_code.is_some() => {}
        "" => note(format_args!("muster: run {id} is {state}")),
        message => note(format_args!("muster: run {id} {state}: {message}")),
    }
}

/// Says how the run ended, and returns the code to exit with.
pub async fn conclude(client: &Client, Outcome { run, output }: &Outcome) -> anyhow::Result<u8> {
    say_how_it_ended(run);
    arrays::list_failures(client, run).await?;
    Ok(match run.state() {
        RunState::Cancelled => CANCELLED,
        RunState::Expired => TIMED_OUT,
        RunState::Succeeded if *output == Copied::Incomplete => {
            note(format_args!("muster: run {} succeeded, but some of its output is missing", short(&run.id)));
            OUR_FAULT
        }
        _ => run.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(OUR_FAULT),
    })
}
