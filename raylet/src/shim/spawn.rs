//! Starting a command as a shell would: in the caller's directory, and with nothing of the raylet's own process state.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use muster_common::{files, process, text};
use muster_proto::v1::Terminal;
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, set_parent_process_death_signal};
use tokio_util::task::AbortOnDropHandle;

use super::input::{self, Feed};
use super::output_file::Copying;
use super::protocol::{ExecSpec, Exit, News, Pipes, Stdin};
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

pub fn spawn(spec: &ExecSpec, [stdout, stderr]: &Pipes) -> Result<Started, News> {
    let fail = |code, message: String| News::Exited(Exit::new(code, message));
    let never_started = |error: io::Error| News::NeverStarted(error.to_string());
    let Some((program, arguments)) = spec.command.split_first() else {
        return Err(fail(NOT_FOUND_CODE, "the command is empty".into()));
    };
    let directory = working_directory(spec, |notice| _ = rustix::io::write(stderr, notice.as_bytes()));
    if let Err(error) = check_directory(&directory) {
        let shown = text::excerpt(&directory.to_string_lossy());
        return Err(fail(CANNOT_START_CODE, format!("cannot use the working directory {shown}: {error}")));
    }
    let to_file = spec.output_file.as_ref().map(|path| {
        Copying::start(&directory.join(files::expand_home(path.into()))).map_err(|error| {
            fail(CANNOT_START_CODE, format!("cannot open {} for its output: {error}", text::excerpt(path)))
        })
    });
    let (to_file, file_pipe) = to_file.transpose()?.unzip();
    let [stdout, stderr] = [stdout, stderr].map(|pipe| file_pipe.as_ref().map_or(pipe.as_fd(), AsFd::as_fd));
    process::set_descriptor_limit(spec.descriptor_limit);

    let mut command = Command::new(program);
    command.args(arguments).current_dir(&directory).env("PWD", &directory).envs(&spec.env);
    command
        .stdin(Stdio::null())
        .stdout(stdout.try_clone_to_owned().map_err(never_started)?)
        .stderr(stderr.try_clone_to_owned().map_err(never_started)?);
    if spec.info.pause_after_ms.is_some() {
        end_with_the_shim(&mut command);
    }
    let mut connect_input = || {
        if let Some(Stdin::Terminal(Terminal { rows, columns, .. })) = spec.stdin {
            let master = input::watch(terminal::attach(&mut command, rows, columns)?)?;
            let copying = tokio::spawn(terminal::copy_output(master.clone(), stdout.try_clone_to_owned()?));
            return Ok((Some(Feed::open(spec.info.lease, master, true)?), Some(AbortOnDropHandle::new(copying))));
        }
        // In a group of its own, so that a script's `kill 0` spares the shim.
        command.process_group(0);
        let Some(Stdin::Pipe(())) = spec.stdin else { return Ok((None, None)) };
        let (reader, writer) = io::pipe()?;
        command.stdin(reader);
        Ok((Some(Feed::open(spec.info.lease, input::watch(writer.into())?, false)?), None))
    };
    let (feed, from_terminal) = connect_input().map_err(never_started)?;
    let error = match as_first_victim(|| spawn_program_or_script(&mut command)) {
        Ok(child) => return Ok(Started { command: Pid::from_child(&child), to_file, feed, from_terminal }),
        Err(error) => error,
    };
    let exists = program.contains('/') && directory.join(program).exists();
    let program = text::clipped(program, 128);
    Err(match (Errno::from_io_error(&error), error.kind()) {
        (Some(Errno::AGAIN | Errno::NOMEM | Errno::MFILE | Errno::NFILE), _) => never_started(error),
        (_, ErrorKind::NotFound) if exists => {
            let advice = "check its first line, and that its lines do not end in CRLF";
            fail(CANNOT_START_CODE, format!("cannot start {program}: its interpreter is not on the node; {advice}"))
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

/// Absolute, and without `.` or `..`, as PWD must be. `notify` gets a line for the command's stderr.
fn working_directory(spec: &ExecSpec, notify: impl FnOnce(String)) -> PathBuf {
    let wanted = files::expand_home(spec.cwd.clone().into());
    let own = || std::env::current_dir().unwrap_or_else(|_| "/".into());
    let base = match Path::new(&spec.caller_dir) {
        _ if wanted.is_absolute() => PathBuf::new(),
        none if none == "" => own(),
        callers if check_directory(callers).is_ok() => own().join(callers),
        callers => {
            let [host, callers, ours] =
                [process::host_name().as_str(), &callers.to_string_lossy(), &own().to_string_lossy()]
                    .map(text::printable);
            notify(format!("muster: {host} cannot use the directory {callers}, so the raylet's {ours} stands in\n"));
            own()
        }
    };
    let directory = PathBuf::from_iter(base.join(wanted).components());
    if directory.iter().any(|part| part == "..") { directory.canonicalize().unwrap_or(directory) } else { directory }
}

fn check_directory(path: &Path) -> io::Result<()> {
    // The dot makes it fail for what is no directory.
    Ok(access(path.join("."), Access::EXEC_OK)?)
}
