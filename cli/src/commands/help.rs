//! `muster --help`, which has its commands in groups. clap can list them only in one.

pub const TEMPLATE: &str = "\
{about-with-newline}
{usage-heading} {usage}

Start work:
  run          Run a command on a node where it fits
  submit       Queue a batch script
  rerun        Start a run again, or only its failed tasks
  ray          Run a Ray cluster, or put Muster's GCS under Ray

Follow work:
  ps           List the runs
  show         Show one run in full
  logs         Print a run's output
  why          Say why a run is pending
  wait         Wait for runs to end
  watch        Print changes as they happen

Change work:
  cancel       End runs
  update       Change what a run asks for
  hold         Keep runs from starting
  release      Let held runs start
  requeue      Stop runs, and queue them again
  signal       Send a signal to a run

Look at the cluster:
  status       Say whether anything is wrong, and what is free
  ui           Open the console
  nodes        List the nodes, or show one with its GPUs
  usage        Show what each owner has used
  doctor       Check this machine and the cluster's set-up

Manage the cluster:
  up           Start a cluster on this machine
  token        Give people and nodes tokens of their own
  limit        Limit what each owner may hold
  drain        Stop new work on nodes or on a GPU
  undrain      Let them take work again
  remove       End a node's work, and its raylet
  members      Show or change the GCS's members
  store        Back the store up, or restore it
  reporting    Show or switch how nodes report

Other:
  kv           Read and write the key-value store
  forward      Give Ray's clients one address that follows the leader
  bench        Measure the GCS under simulated fleets
  completions  Print a script that completes commands and names
  help         Print the help of a command

Options:
{options}{after-help}";

pub const EXAMPLES: &str = "\
Examples:
  muster up                             start a cluster on this machine
  muster run -- python train.py         run a command on it
  muster why 3f2a                       ask why a run is pending
  muster ray install                    put Muster's GCS under Ray

Exit codes: 0 for success, 1 for a failure, 2 for a mistake in the command line. See also `muster run --help`.";

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use muster_common::settings;

    use super::super::Flags;
    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let mut listed = Vec::from_iter(TEMPLATE.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next()));
        let command = <Flags>::command();
        let mut all = Vec::from_iter(command.get_subcommands().map(clap::Command::get_name).chain(["help"]));
        listed.sort();
        all.sort();
        assert_eq!(listed, all);
    }

    #[test]
    fn every_command_has_examples_and_each_of_them_parses() {
        for command in <Flags>::command().get_subcommands() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples =
                Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  ")?.split_once("muster ")));
            assert!(!examples.is_empty(), "`muster {}` has no example", command.get_name());
            for (_, example) in examples {
                let words = example.split(' ').take_while(|word| !["|", "<"].contains(word));
                let words = words.map(|word| word.strip_suffix(')').unwrap_or(word).trim_matches('\''));
                if let Err(error) =
                    settings::command::<Flags>().try_get_matches_from(["muster"].into_iter().chain(words))
                {
                    panic!("muster {example}: {error}");
                }
            }
        }
    }
}
