use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use bytes::Bytes;
use futures_util::SinkExt;
use muster_common::Token;
use muster_proto::v1::Terminal;
use tempfile::TempDir;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::*;
use crate::shim::protocol::{Greeting, NAME_VARIABLE, News, ToRaylet};
use crate::shim::tests::{CHILDREN, until};

fn launcher(directory: &TempDir) -> Launcher {
    let gpu = |name: &str| Device { name: name.into(), uuid: format!("GPU-{name}"), ..Device::default() };
    Launcher {
        outputs: Outputs::open(&directory.path().join("output"), None, None).unwrap(),
        shims: Shims::new(Token::random(), format!("muster-{:x}-", fastrand::u64(..)), Err("this is a test".into())),
        gpus: vec![gpu("5"), gpu("7")],
        gpu_watch: GpuWatch::default(),
        grace: Duration::ZERO,
        run_as: None,
        gcs_variables: Vec::new(),
    }
}

/// A process as the shim of this name would have started it.
struct Marked(Child);

impl Marked {
    async fn start(shim: &str) -> Self {
        let child = Command::new("sleep").arg("600").env(NAME_VARIABLE, shim).spawn().unwrap();
        until(|| std::fs::read(format!("/proc/{}/environ", child.id())).is_ok_and(|it| !it.is_empty())).await;
        Self(child)
    }

    /// Asks it to end, and returns whether it had been killed before.
    fn was_killed(mut self) -> bool {
        let _ = rustix::process::kill_process(rustix::process::Pid::from_child(&self.0), rustix::process::Signal::TERM);
        self.0.wait().unwrap().signal() == Some(libc::SIGKILL)
    }
}

async fn accept_with_pipes(listener: &UnixListener) -> UnixStream {
    let ((socket, _), (pipe, _)) = (listener.accept().await.unwrap(), io::pipe().unwrap());
    protocol::send_pipes(&socket, &[pipe.as_fd(), pipe.as_fd()]).unwrap();
    socket
}

/// It stays connected until the raylet goes.
async fn greet(listener: UnixListener, lease: u64) {
    let mut raylet = ToRaylet::new(accept_with_pipes(&listener).await);
    let info = CommandInfo { lease, ..CommandInfo::default() };
    raylet.queue(News::Greeting(Greeting { info, earlier: Vec::new() }.into()));
    raylet.receive().await;
}

#[tokio::test]
async fn only_what_has_no_living_shim_is_killed() {
    let (_turn, directory) = (CHILDREN.lock().await, TempDir::new().unwrap());
    let shims = launcher(&directory).shims;
    let names = ["readable", "unreadable", "silent", "dead"].map(|kind| format!("{}{kind}", shims.prefix));
    let [readable, unreadable, silent] =
        [0, 1, 2].map(|n| UnixListener::bind(protocol::socket_path(&names[n])).unwrap());
    let mut commands = Vec::new();
    for name in names.iter().map(String::as_str).chain(["muster-of-another-raylet"]) {
        commands.push(Marked::start(name).await);
    }
    tokio::spawn(greet(readable, 1));
    let talk_nonsense = async {
        let mut raylet = Framed::new(accept_with_pipes(&unreadable).await, LengthDelimitedCodec::new());
        raylet.send(Bytes::from("nonsense")).await.unwrap();
        raylet
    };
    let (found, nonsense) = tokio::join!(shims.adopt(), talk_nonsense);
    let (adopted, unidentified) = found.unwrap();
    assert_eq!(Vec::from_iter(adopted.iter().map(|it| it.greeting.info.lease)), [1]);
    assert_eq!(Vec::from_iter(commands.into_iter().map(Marked::was_killed)), [false, false, false, true, false]);

    let Ok([late, unreadable]) = <[_; 2]>::try_from(unidentified) else { panic!("two shims are unidentified") };
    tokio::spawn(greet(silent, 2));
    assert_eq!(late.introduction.await.unwrap().adopt(late.process).greeting.info.lease, 2);
    drop(nonsense);
    assert!(unreadable.introduction.await.is_none());
}

#[tokio::test]
async fn the_end_of_a_shim_kills_its_orphans_and_no_other_child() {
    let _turn = CHILDREN.lock().await;
    let (orphan, tunnel) = (Marked::start("muster-gone").await, Marked::start("").await);
    strays::kill_orphans(u32::MAX, "muster-gone", None);
    assert_eq!((process::session_of(orphan.0.id()), tunnel.was_killed()), (None, false));
}

#[test]
fn a_task_gets_its_devices_its_line_and_its_file_and_the_next_raylet_finds_the_same_grant() {
    let directory = TempDir::new().unwrap();
    let mut launcher = launcher(&directory);
    let grant = Grant { run_id: "r".into(), resources: [("GPU".into(), 1.0)].into(), gpus: vec![1], needs_port: false };
    let launch = Launch { output: "{task}.log".into(), terminal: Some(Terminal::default()), ..Launch::default() };
    let task = TaskInput { index: 4, line: Some("a b".into()) };
    let spec = launcher.template(1, grant.clone(), launch).prepare(Some(task)).spec;
    let variables = ["CUDA_VISIBLE_DEVICES", "MUSTER_TASK", "MUSTER_LINE", "TERM"].map(|name| &*spec.env[name]);
    assert_eq!((variables, spec.output_file.as_deref()), (["7", "4", "a b", "xterm"], Some("4.log")));

    launcher.gpus.reverse();
    assert_eq!(launcher.grant_of(&spec.info), Grant { gpus: vec![0], ..grant });
}
