//! A real shim with real commands, in this process, against a raylet that follows a script.

use std::io::{self, PipeReader, Read};
use std::os::unix::net::UnixDatagram;

use muster_common::process;
use muster_common::time::millis;
use muster_proto::v1::Input;
use tempfile::TempDir;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinHandle;

use super::protocol::{CommandInfo, Greeting, Received, Stdin, ToShim};
use super::*;

/// A shim takes every child of the process for its own, so the tests that have children take turns.
pub static CHILDREN: Mutex<()> = Mutex::const_new(());

const PERMIT: Duration = Duration::from_secs(600);

struct Raylet {
    name: String,
    connection: ToShim,
    pipes: UnixDatagram,
    directory: TempDir,
    shim: JoinHandle<anyhow::Result<()>>,
    _turn: MutexGuard<'static, ()>,
}

impl Raylet {
    async fn with_a_shim() -> Self {
        let _turn = CHILDREN.lock().await;
        sys::set_child_subreaper(Some(sys::getpid())).unwrap();
        let name = format!("muster-test-{:x}", fastrand::u64(..));
        let ((ours, theirs), (pipes, their_pipes)) = (UnixStream::pair().unwrap(), UnixDatagram::pair().unwrap());
        let mut shim = Shim::new(Uplink::open(&name, theirs).unwrap(), their_pipes.into(), None).unwrap();
        let shim = tokio::spawn(async move { shim.serve().await });
        Self { name, connection: ToShim::new(ours), pipes, directory: TempDir::new().unwrap(), shim, _turn }
    }

    /// Returns the command's stdout.
    async fn run(&mut self, script: &str, adjust: impl FnOnce(&mut ExecSpec)) -> PipeReader {
        let mut spec = ExecSpec {
            info: CommandInfo { lease: 1, ..CommandInfo::default() },
            command: ["sh", "-c", script].map(Into::into).into(),
            cwd: self.directory.path().display().to_string(),
            grace_ms: 600_000,
            ..ExecSpec::default()
        };
        adjust(&mut spec);
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe().unwrap(), io::pipe().unwrap());
        let pipes = [stdout_end.as_fd(), stderr_end.as_fd(), stdout.as_fd(), stderr.as_fd()];
        protocol::send_pipes(&self.pipes, &pipes).unwrap();
        self.order(Order::Run(spec.into())).await;
        stdout
    }

    async fn order(&mut self, order: Order) {
        self.connection.queue(order);
        self.connection.flush().await.unwrap();
    }

    async fn news(&mut self) -> News {
        loop {
            match self.connection.receive().await {
                Received::Message(News::Using(_)) => {}
                Received::Message(news) => return news,
                other => panic!("{other:?}"),
            }
        }
    }

    async fn exit(&mut self) -> Exit {
        match self.news().await {
            News::Exited(exit) => exit,
            other => panic!("{other:?}"),
        }
    }

    /// Dies, and is replaced. Returns what the shim tells the new raylet, and the command's stdout.
    async fn restart(&mut self) -> (Greeting, PipeReader) {
        self.disconnect();
        let socket = UnixStream::connect(protocol::socket_path(&self.name)).await.unwrap();
        let [stdout, _] = socket.async_io(Interest::READABLE, || protocol::receive_pipes(&socket)).await.unwrap();
        self.connection = ToShim::new(socket);
        let News::Greeting(greeting) = self.news().await else { panic!("the greeting comes first") };
        (*greeting, stdout.into())
    }

    fn disconnect(&mut self) {
        self.connection = ToShim::new(UnixStream::pair().unwrap().0);
    }

    fn has_file(&self, name: &str) -> bool {
        self.directory.path().join(name).exists()
    }
}

pub async fn until(condition: impl Fn() -> bool) {
    for _ in 0..4000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("the condition never came true");
}

/// Lets the command be retried, with a permit that lasts `time_left` more.
fn with_permit(time_left: Duration) -> impl FnOnce(&mut ExecSpec) {
    move |spec| spec.info.pause_after_ms = Some(millis(process::time_since_boot() + time_left))
}

/// Makes a permit from [`with_permit`] last [`PERMIT`] longer.
fn renewal() -> Order {
    Order::Renew(millis(PERMIT))
}

fn all_are_paused() -> bool {
    let status = |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let all = process::descendants(|_| true);
    !all.is_empty() && all.into_iter().all(|pid| status(pid).contains("State:\tT"))
}

#[tokio::test]
async fn the_exit_comes_only_when_every_descendant_is_gone() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("(setsid sleep 600 &); exit 3", |_| ()).await;
    let exit = raylet.exit().await;
    assert_eq!((exit.code, exit.was_stopped, process::descendants(|_| true)), (3, false, vec![]));
}

#[tokio::test]
async fn what_ignores_a_stop_is_killed_after_its_grace() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("trap '' TERM; touch ready; sleep 600", |spec| spec.grace_ms = 50).await;
    until(|| raylet.has_file("ready")).await;
    raylet.order(Order::Stop(())).await;
    let exit = raylet.exit().await;
    assert_eq!((exit.code, exit.was_stopped), (137, true));
}

#[tokio::test]
async fn a_time_limit_ends_the_command_and_the_shim_takes_another() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("sleep 600", |spec| spec.time_limit_ms = Some(20)).await;
    assert_eq!(raylet.exit().await.code, 124);
    raylet.run("", |spec| spec.command = vec!["no-such-program".into()]).await;
    assert_eq!(raylet.exit().await.code, 127);
}

#[tokio::test]
async fn the_next_raylet_gets_the_earlier_results_the_exit_and_the_unread_output() {
    let mut raylet = Raylet::with_a_shim().await;
    for task in [1, 2] {
        raylet.run(&format!("echo task {task}; exit {task}"), |spec| spec.info.task = Some(task)).await;
        raylet.exit().await;
    }
    let (Greeting { info, earlier }, stdout) = raylet.restart().await;
    assert_eq!((info.task, Vec::from_iter(earlier.iter().map(|exit| exit.code))), (Some(2), vec![1]));
    assert_eq!((raylet.exit().await.code, io::read_to_string(stdout).unwrap().as_str()), (2, "task 2\n"));

    raylet.order(Order::Release(())).await;
    raylet.disconnect();
    raylet.shim.await.unwrap().unwrap();
}

#[tokio::test]
async fn nothing_starts_under_a_lapsed_permit() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("touch ran", with_permit(Duration::ZERO)).await;
    raylet.order(Order::Stop(())).await;
    assert_eq!(raylet.exit().await.message, "it was stopped before it began");
    assert!(!raylet.has_file("ran"));

    raylet.run("touch ran", with_permit(Duration::ZERO)).await;
    raylet.order(renewal()).await;
    assert_eq!((raylet.exit().await.code, raylet.has_file("ran")), (0, true));
}

#[tokio::test]
async fn a_command_is_paused_when_its_permit_lapses_and_goes_on_when_it_is_renewed() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("until [ -e go ]; do sleep 0.01; done", with_permit(Duration::from_secs(1))).await;
    until(all_are_paused).await;
    std::fs::write(raylet.directory.path().join("go"), "").unwrap();
    raylet.order(renewal()).await;
    assert_eq!(raylet.exit().await.code, 0);
}

#[tokio::test]
async fn a_paused_command_that_is_stopped_never_runs_again() {
    let mut raylet = Raylet::with_a_shim().await;
    raylet.run("trap 'touch ran' TERM; sleep 600 & wait", with_permit(Duration::from_secs(1))).await;
    until(all_are_paused).await;
    raylet.order(Order::Stop(())).await;
    assert_eq!((raylet.exit().await.code, raylet.has_file("ran")), (137, false));
}

#[tokio::test]
async fn input_that_is_sent_again_reaches_the_command_once() {
    let (mut raylet, lease) = (Raylet::with_a_shim().await, fastrand::u64(..));
    let with_input = |spec: &mut ExecSpec| (spec.info.lease, spec.stdin) = (lease, Some(Stdin::Pipe(())));
    let mut stdout = raylet.run("touch ready; cat", with_input).await;
    until(|| raylet.has_file("ready")).await;
    for (offset, data, taken) in [(0, "ab", 2), (0, "abc", 3), (9, "after a gap", 3)] {
        let input = Input { offset, data: data.into(), ..Input::default() };
        assert_eq!(input::write(lease, &input).await.unwrap().taken, taken);
    }
    input::write(lease, &Input { offset: 3, ends: true, ..Input::default() }).await.unwrap();
    assert_eq!(raylet.exit().await.code, 0);
    let mut echoed = [0; 8];
    let length = stdout.read(&mut echoed).unwrap();
    assert_eq!(&echoed[..length], b"abc");
}
