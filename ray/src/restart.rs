//! Replacing a head's running GCS with the installed one, under the cluster.
//!
//! The new process gets the old one's command line, environment and directory, which together say where the store is.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use muster_common::rpc::{Channel, Dialer, Plaintext};
use muster_common::{Time, text};
use muster_proto::ray::actor_table_data::ActorState;
use muster_proto::ray::gcs_node_info::GcsNodeState;
use muster_proto::ray::*;
use muster_proto::v1::{ListRunsRequest, runs};
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::time::{sleep, timeout};

use crate::install::is_muster;
use crate::running::{RunningGcs, Storage};

const DEADLINE: Duration = Duration::from_secs(10);
/// Ray's processes wait 60 s for their GCS. Going back must fit in that too.
const START_PATIENCE: Duration = Duration::from_secs(25);
const STOP_PATIENCE: Duration = Duration::from_secs(5);
/// Raylets dial again after 2 s.
const SETTLING: Duration = Duration::from_secs(3);

/// What a GCS says of its cluster.
pub struct Census {
    cluster_id: Bytes,
    pub live_nodes: BTreeSet<Bytes>,
    pub live_actors: BTreeSet<Bytes>,
    dead_actors: BTreeSet<Bytes>,
}

pub struct Restarted {
    pub pid: u32,
    pub census: Census,
}

impl RunningGcs {
    pub async fn restart(&self) -> anyhow::Result<Restarted> {
        self.check_ray_is_unchanged()?;
        // Stock's cannot prove that it holds the token. But it is this user's own process, and was read from it.
        let gcs = Dialer { plaintext: Plaintext::Anywhere, ..self.dialer()? }.channel(self.address.clone());
        self.check_nothing_is_lost(&gcs).await?;
        let before = Census::take(&gcs).await.context("the running GCS does not list its cluster")?;
        // Both are gone once the process is.
        let directory = fs::canonicalize(self.working_directory()).unwrap_or_else(|_| "/".into());
        let previous = Previous::keep(self)?;

        stop(self.pid)?;
        let failure = match self.start(self.program(), &directory, &gcs, &before).await {
            Ok(pid) => return Ok(Restarted { pid, census: settle(&gcs, &before).await? }),
            Err(failure) => failure,
        };
        let log = self.launch.flag("stderr_filepath").unwrap_or("its log");
        match self.start(&previous.0, &directory, &gcs, &before).await {
            Ok(pid) => bail!("the new GCS {failure:#}, so the old one runs again, as process {pid}; see {log}"),
            Err(second) => bail!("the new GCS {failure:#}, and then the old one {second:#}; see {log}"),
        }
    }

    async fn check_nothing_is_lost(&self, gcs: &Channel) -> anyhow::Result<()> {
        let (from_muster, to_muster) = (self.is_muster, is_muster(self.program())?);
        match self.storage()? {
            Storage::Memory => {
                bail!("this GCS keeps the cluster only in memory, so a restart would lose it: restart Ray instead")
            }
            Storage::Directory if from_muster != to_muster => {
                bail!("stock and Muster cannot read each other's directory, so the cluster would be lost: use Redis")
            }
            Storage::Directory | Storage::Redis => {}
        }
        ensure!(
            from_muster || !self.is_watched(),
            "stock's GCS may have to be killed, and `ray start --block` would then stop the head: restart the head \
             instead, which takes the cluster over from its store"
        );
        let elects = self.launch.config()?.leader_election;
        ensure!(
            !elects || (from_muster && to_muster),
            "stock's GCS elects no leader: restart Ray on both heads instead"
        );
        if from_muster && !to_muster {
            let request = ListRunsRequest { page_size: 1, ..ListRunsRequest::default() };
            let unfinished = gcs.call_within(DEADLINE, runs::LIST_RUNS, &request).await.map_err(in_words)?.runs;
            ensure!(unfinished.is_empty(), "stock's GCS would not serve the runs that `muster ps` lists: cancel them");
        }
        Ok(())
    }

    /// Returns once it serves the cluster of `before`. If it does not, it is ended.
    async fn start(&self, program: &Path, directory: &Path, gcs: &Channel, before: &Census) -> anyhow::Result<u32> {
        let on_same_port = |argument: &OsString| match argument.to_string_lossy().starts_with("--gcs_server_port=") {
            true => format!("--gcs_server_port={}", self.address.port()).into(),
            false => argument.clone(),
        };
        let mut command = Command::new(program);
        command.arg0(&self.arguments[0]).args(self.arguments[1..].iter().map(on_same_port));
        command.env_clear().envs(self.environment.clone()).current_dir(directory).process_group(0);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().context("did not run")?;
        let outcome = timeout(START_PATIENCE, serves(&mut child, gcs, before)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("did not serve within {}", text::span(START_PATIENCE))));
        if outcome.is_err() {
            child.kill()?;
            child.wait()?;
        }
        outcome.map(|()| child.id())
    }
}

async fn serves(child: &mut Child, gcs: &Channel, before: &Census) -> anyhow::Result<()> {
    loop {
        if let Some(status) = child.try_wait()? {
            bail!("ended with {status}");
        }
        if let Ok(after) = Census::take(gcs).await {
            ensure!(after.cluster_id == before.cluster_id, "began another cluster");
            let lost = before.live_actors.difference(&after.live_actors).filter(|id| !after.dead_actors.contains(*id));
            let lost = lost.count();
            ensure!(lost == 0, "lacks {}", text::count(lost, "actor"));
            return Ok(());
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// A raylet that cannot work with the new GCS is lost only when it has tried to.
async fn settle(gcs: &Channel, before: &Census) -> anyhow::Result<Census> {
    let deadline = Time::now() + SETTLING;
    loop {
        let after = Census::take(gcs).await.context("the new GCS served, and then stopped answering")?;
        let lost = before.live_nodes.difference(&after.live_nodes).count();
        ensure!(lost == 0, "the new GCS serves, but has lost {}: see `ray list nodes`", text::count(lost, "node"));
        if deadline < Time::now() {
            return Ok(after);
        }
        sleep(SETTLING / 3).await;
    }
}

/// Stock's often hangs on its way out.
fn stop(pid: i32) -> anyhow::Result<()> {
    let process = pidfd_open(Pid::from_raw(pid).context("no such process")?, PidfdFlags::empty())?;
    for (signal, patience) in [(Signal::TERM, Some(STOP_PATIENCE.try_into()?)), (Signal::KILL, None)] {
        pidfd_send_signal(&process, signal)?;
        if retry_on_intr(|| poll(&mut [PollFd::new(&process, PollFlags::IN)], patience.as_ref()))? > 0 {
            break;
        }
    }
    Ok(())
}

/// A copy of the running program to go back to. It has the same name, by which `ray stop` finds its process.
struct Previous(PathBuf);

impl Previous {
    fn keep(gcs: &RunningGcs) -> anyhow::Result<Self> {
        let directory = gcs.program().with_extension(format!("previous-{}", gcs.pid));
        let copy = Self(directory.join("gcs_server"));
        let kept = fs::create_dir(&directory).and_then(|()| fs::copy(gcs.executable(), &copy.0));
        match kept {
            Ok(_) => Ok(copy),
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                std::mem::forget(copy);
                bail!("another restart is under way; if none is, remove {}", directory.display())
            }
            Err(error) => bail!("cannot keep the running GCS in {}, to go back to: {error}", directory.display()),
        }
    }
}

impl Drop for Previous {
    fn drop(&mut self) {
        let _ = self.0.parent().map(fs::remove_dir_all);
    }
}

impl Census {
    async fn take(gcs: &Channel) -> anyhow::Result<Self> {
        let take = async {
            let cluster_id = gcs.call(node_info_gcs_service::GET_CLUSTER_ID, &GetClusterIdRequest {}).await?.cluster_id;
            let nodes = gcs.call(node_info_gcs_service::GET_ALL_NODE_INFO, &GetAllNodeInfoRequest::default()).await?;
            let request = GetAllActorInfoRequest { show_dead_jobs: true, ..GetAllActorInfoRequest::default() };
            let actors = gcs.call(actor_info_gcs_service::GET_ALL_ACTOR_INFO, &request).await?;
            Ok((cluster_id, nodes.node_info_list, actors.actor_table_data))
        };
        let (cluster_id, nodes, actors) = timeout(DEADLINE, take).await?.map_err(in_words)?;
        let live_nodes = nodes.into_iter().filter(|node| node.state() == GcsNodeState::Alive);
        let mut census = Self {
            cluster_id,
            live_nodes: live_nodes.map(|node| node.node_id).collect(),
            live_actors: BTreeSet::new(),
            dead_actors: BTreeSet::new(),
        };
        for actor in actors {
            let actor = ActorTableData::decode(actor)?;
            let is_dead = actor.state() == ActorState::Dead;
            if is_dead { &mut census.dead_actors } else { &mut census.live_actors }.insert(actor.actor_id);
        }
        Ok(census)
    }
}

fn in_words(status: tonic::Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}
