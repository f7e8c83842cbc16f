//! Starting a command as its owner's shell would, and with nothing of the raylet's own process state.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use muster_common::{process, text};
use muster_proto::v1::{Lack, Terminal};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, set_parent_process_death_signal, umask};
use tokio::net::UnixListener;
use tokio_util::task::AbortOnDropHandle;

use super::account::Account;
use super::input::{self, Feed};
use super::output_file::Copying;
use super::protocol::{ExecSpec, Exit, News, Pipes, Stdin};
use super::surroundings::Surroundings;
use super::terminal;

const CANNOT_START_CODE: i32 = 126;
const NOT_FOUND_CODE: i32 = 127;

/// Closes the descriptors, and restores the signals, that whatever started the raylet left open, ignored or blocked.
/// It must be the shim's first act.
#[allow(unsafe_code, reason = "the standard library can neither reset a signal nor close what it does not own")]
pub fn shed_inherited_state() -> io::Result<()> {
    let open = std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for descriptor in Vec::<i32>::from_iter(open).into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: nothing in this process owns a descriptor yet, and the listing's own is closed already.
        unsafe { libc::close(descriptor) };
    }
    // The standard library ignores SIGPIPE here, and restores it for each child.
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| *signal != libc::SIGPIPE) {
        // SAFETY: no handler of this process's is needed yet. A signal that cannot be set only gives an error.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: a set of zeros is the empty one, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut()) };
    Ok(())
}

pub struct Started {
    pub command: Pid,
    pub to_file: Option<Copying>,
    pub feed: Option<Feed>,
    pub from_terminal: Option<AbortOnDropHandle<io::Result<()>>>,
}

/// Without an `account`, it runs as the raylet does.
pub fn spawn(spec: &ExecSpec, pipes: &Pipes, account: Option<&Arc<Account>>) -> Result<Started, News> {
    process::set_descriptor_limit(spec.descriptor_limit);
    if let Some(account) = account {
        // Or `> /dev/stderr` would be refused.
        let chown = |pipe| rustix::fs::fchown(pipe, Some(account.uid), Some(account.gid));
        pipes.iter().try_for_each(chown).map_err(|error| never_started(error.into()))?;
    }
    let listener = spec.stdin.as_ref().map(|_| input::listen(spec.info.lease)).transpose().map_err(never_started)?;
    let own_umask = spec.tools.umask.map(|mask| umask(Mode::from_bits_truncate(mask)));
    let started = as_first_victim(|| {
        let _rights = account.map(|account| account.assume()).transpose().map_err(never_started)?;
        spawn_as_owner(spec, pipes, listener, account)
    });
    own_umask.map(umask);
    started
}

fn never_started(error: io::Error) -> News {
    News::NeverStarted(error.to_string())
}

fn spawn_as_owner(
    spec: &ExecSpec,
    [stdout, stderr]: &Pipes,
    listener: Option<UnixListener>,
    account: Option<&Arc<Account>>,
) -> Result<Started, News> {
    let fail = |code, message: String| News::Exited(Exit::new(code, message));
    let Some((program, arguments)) = spec.command.split_first() else {
        return Err(fail(NOT_FOUND_CODE, "the command is empty".into()));
    };
    let around = Surroundings::of(spec, account.map(|it| &**it)).map_err(|why| News::lacking(Lack::Directory, &why))?;
    let to_file = spec.output_file.as_ref().map(|path| {
        Copying::start(&around.resolve(path)).map_err(|error| {
            fail(CANNOT_START_CODE, format!("cannot open {} for its output: {error}", text::excerpt(path)))
        })
    });
    let (to_file, file_pipe) = to_file.transpose()?.unzip();
    let [stdout, stderr] = [stdout, stderr].map(|pipe| file_pipe.as_ref().map_or(pipe.as_fd(), AsFd::as_fd));

    let mut command = Command::new(around.find_program(program));
    command.arg0(program).args(arguments).current_dir(&around.directory).env_clear().envs(&around.variables);
    command
        .stdin(Stdio::null())
        .stdout(stdout.try_clone_to_owned().map_err(never_started)?)
        .stderr(stderr.try_clone_to_owned().map_err(never_started)?);
    if let Some(account) = account {
        account.hand_to(&mut command);
    }
    // After the change of user, which would undo it.
    if spec.info.pause_after_ms.is_some() {
        end_with_the_shim(&mut command);
    }
    let connect_input = || {
        if let Some(Stdin::Terminal(Terminal { rows, columns, .. })) = spec.stdin {
            let master = input::watch(terminal::attach(&mut command, rows, columns)?)?;
            let copying = tokio::spawn(terminal::copy_output(master.clone(), stdout.try_clone_to_owned()?));
            return Ok((listener.map(|it| Feed::new(it, master, true)), Some(AbortOnDropHandle::new(copying))));
        }
        // In a group of its own, so that a script's `kill 0` spares the shim.
        command.process_group(0);
        let Some(listener) = listener else { return Ok((None, None)) };
        let (reader, writer) = io::pipe()?;
        command.stdin(reader);
        Ok((Some(Feed::new(listener, input::watch(writer.into())?, false)), None))
    };
    let (feed, from_terminal) = connect_input().map_err(never_started)?;
    let error = match spawn_program_or_script(&mut command) {
        Ok(child) => return Ok(Started { command: Pid::from_child(&child), to_file, feed, from_terminal }),
        Err(error) => error,
    };
    let exists = program.contains('/') && around.directory.join(program).exists();
    let program = text::clipped(program, 128);
    Err(match (Errno::from_io_error(&error), error.kind()) {
        // It is no fault of the node's, which goes on taking others' work.
        (Some(Errno::AGAIN), _) if account.is_some_and(|it| it.limits_processes()) => {
            News::lacking(Lack::Account, &anyhow::anyhow!("the account has reached its limit of processes there"))
        }
        (Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE), _) => never_started(error),
        (_, ErrorKind::NotFound) if exists => {
            let advice = "check its first line, and that its lines do not end in CRLF";
            fail(CANNOT_START_CODE, format!("cannot start {program}: its interpreter is not on the node; {advice}"))
        }
        (_, ErrorKind::NotFound) if arguments.is_empty() && program.contains(' ') => {
            fail(NOT_FOUND_CODE, format!("{program}: command not found; no shell reads it unless you write sh -c '…'"))
        }
        (_, ErrorKind::NotFound) => {
            fail(NOT_FOUND_CODE, format!("{program}: command not found on the node; check its path there"))
        }
        _ => fail(CANNOT_START_CODE, format!("cannot start {program}: {error}")),
    })
}

/// A script without `#!` is run by `sh`, as a shell would have it.
#[allow(unsafe_code, reason = "only with a step between fork and exec does the standard library call `execvp`")]
fn spawn_program_or_script(command: &mut Command) -> io::Result<Child> {
    match command.spawn() {
        // SAFETY: the closure does nothing.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOEXEC) => {
            unsafe { command.pre_exec(|| Ok(())) }.spawn()
        }
        spawned => spawned,
    }
}

/// When memory runs out, the kernel then kills what `spawn` starts before it kills a shim or the raylet.
fn as_first_victim<T>(spawn: impl FnOnce() -> T) -> T {
    const PATH: &str = "/proc/self/oom_score_adj";
    static OWN: LazyLock<Option<(File, i32)>> = LazyLock::new(|| {
        Some((File::options().write(true).open(PATH).ok()?, std::fs::read_to_string(PATH).ok()?.trim().parse().ok()?))
    });
    let Some((file, own)) = &*OWN else { return spawn() };
    let set = |score: i32| _ = file.write_at(score.to_string().as_bytes(), 0);
    set((own + 500).min(1000));
    let spawned = spawn();
    set(*own);
    spawned
}

/// Without its shim nothing would pause it. This rules out the quickest way of starting a process, so others go without.
#[allow(unsafe_code, reason = "the signal must be asked for between fork and exec")]
fn end_with_the_shim(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}
