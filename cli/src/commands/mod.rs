//! The `muster` command.

mod arrays;
pub mod bench;
mod caller;
mod cancel;
mod change;
mod completions;
mod doctor;
mod drain;
mod follow;
mod format;
mod forward;
mod help;
mod input;
mod kv;
mod limit;
mod logs;
mod members;
mod node;
mod nodes;
mod period;
mod ps;
mod ray;
mod ray_run;
#[cfg(test)]
mod reference;
mod relay;
mod reporting;
mod request;
mod rerun;
mod run;
mod show;
mod states;
mod status;
mod store;
mod stored;
mod submit;
mod token;
mod ui;
mod up;
mod usage;
mod wait;
mod watch;
mod why;

use std::ffi::OsString;

use clap::Subcommand;
use muster_common::discovery::Discovery;

use self::format::{Format, Receipt};
use crate::client::Client;
use crate::{Failure, Outcome, block_on, gcs, parse};

/// For listings. The GCS makes a page shorter if its rows are large.
const PAGE_SIZE: u32 = 5000;
/// How many calls about different runs are in flight at once.
const CALLS_AT_ONCE: usize = 64;

/// Muster, a cluster control plane
#[derive(clap::Parser)]
#[command(name = "muster", version, help_template = help::TEMPLATE, after_help = help::EXAMPLES)]
struct Flags<Bench: clap::Args = bench::Unparsed> {
    #[command(subcommand)]
    command: Command<Bench>,

    #[command(flatten)]
    discovery: Discovery,
}

#[derive(Subcommand)]
enum Command<Bench: clap::Args> {
    Up(Box<up::Up>),
    #[command(flatten)]
    Remote(Remote),
    Submit(Box<submit::Submit>),
    Doctor(doctor::Doctor),
    /// Back the GCS's store up, or restore it
    #[command(subcommand, after_help = store::EXAMPLES)]
    Store(store::Store),
    Members(members::Members),
    Forward(forward::Forward),
    Ray(ray::Ray),
    Bench(Bench),
    Completions(completions::Completions),
}

/// The commands that call a running GCS.
#[derive(Subcommand)]
enum Remote {
    Status(status::Status),
    Ui(ui::Ui),
    Nodes(nodes::List),
    Run(Box<run::Run>),
    Rerun(Box<rerun::Rerun>),
    Ps(ps::Ps),
    Show(show::Show),
    Logs(logs::Logs),
    Wait(wait::Wait),
    Cancel(cancel::Cancel),
    Update(Box<change::Update>),
    /// Keep waiting runs, or the rest of an array, from starting
    #[command(after_help = "Example:\n  muster hold 3f2a nightly")]
    Hold(change::Targets),
    Release(change::Release),
    /// Warn and stop runs, which then wait again without using a retry
    #[command(after_help = "Example:\n  muster requeue 3f2a")]
    Requeue(change::Targets),
    Signal(change::Signal),
    Why(why::Why),
    Usage(usage::Usage),
    /// Limit what each owner may hold and ask for
    #[command(subcommand, after_help = limit::EXAMPLES)]
    Limit(limit::Limit),
    Watch(watch::Watch),
    Drain(drain::Drain),
    Undrain(drain::Undrain),
    Remove(drain::Remove),
    Reporting(reporting::Reporting),
    /// Read and write the cluster's key-value store
    #[command(subcommand, after_help = kv::EXAMPLES)]
    Kv(kv::Kv),
    /// Give people and nodes tokens of their own
    #[command(subcommand, after_help = token::EXAMPLES)]
    Token(token::Token),
}

pub fn main(arguments: Vec<OsString>) -> Outcome {
    completions::answer_the_shell();
    let Flags { command, discovery }: Flags = parse(arguments.clone())?;
    match command {
        Command::Up(up) => block_on(gcs::serving_threads(), up.run(&discovery))??,
        Command::Submit(typed) => {
            let batch = typed.read()?;
            let Flags { command, discovery }: Flags = parse(batch.arguments(arguments))?;
            let Command::Submit(submit) = command else { unreachable!("only flags were added") };
            block_on(1, async { submit.run(batch, &Client::new(&discovery).await?).await })??;
        }
        Command::Store(store) => block_on(1, store.run(&discovery))??,
        Command::Members(members) => block_on(1, members.run(&discovery))??,
        Command::Forward(forward) => block_on(1, forward.run(&discovery))??,
        Command::Bench(_) => bench::exec(arguments)?,
        Command::Ray(ray) => return block_on(1, ray.run(&discovery))?,
        Command::Completions(completions) => completions.run()?,
        Command::Doctor(doctor) => return Ok(block_on(1, doctor.run(&discovery))??),
        Command::Remote(remote) => {
            // These pass a command's exit code on, so their own failures need a code that commands rarely use.
            let code = if matches!(remote, Remote::Run(_) | Remote::Wait(_)) { follow::OUR_FAULT } else { 1 };
            return block_on(1, remote.run(&discovery))?.map_err(|error| Failure { code, error });
        }
    }
    Ok(0)
}

impl Remote {
    async fn run(self, discovery: &Discovery) -> anyhow::Result<u8> {
        let client = &Client::new(discovery).await?;
        match self {
            Self::Run(run) => return run.run(client).await,
            Self::Wait(wait) => return wait.run(client).await,
            Self::Status(status) => status.run(client).await?,
            Self::Ui(ui) => ui.run(client).await?,
            Self::Nodes(list) => list.run(client).await?,
            Self::Rerun(rerun) => rerun.run(client).await?,
            Self::Ps(ps) => ps.run(client).await?,
            Self::Show(show) => show.run(client).await?,
            Self::Logs(logs) => return logs.run(client).await,
            Self::Release(release) => release.run(client).await?,
            Self::Cancel(cancel) => return cancel.run(client).await,
            Self::Update(update) => update.run(client).await?,
            Self::Hold(targets) => targets.hold(client).await?,
            Self::Requeue(targets) => targets.requeue(client).await?,
            Self::Signal(signal) => signal.run(client).await?,
            Self::Limit(limit) => limit.run(client).await?,
            Self::Why(why) => why.run(client).await?,
            Self::Watch(watch) => watch.run(client).await?,
            Self::Drain(drain) => drain.run(client).await?,
            Self::Undrain(undrain) => undrain.run(client).await?,
            Self::Remove(remove) => remove.run(client).await?,
            Self::Reporting(reporting) => reporting.run(client).await?,
            Self::Usage(usage) => usage.run(client).await?,
            Self::Token(token) => token.run(client).await?,
            Self::Kv(kv) => kv.run(client).await?,
        }
        Ok(0)
    }
}

/// One that was built or installed with this program.
pub fn installed_program(name: &str) -> anyhow::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    anyhow::ensure!(
        path.exists(),
        "{} is missing: run `cargo build` with the profile that built this, or install Muster",
        path.display()
    );
    Ok(path)
}
