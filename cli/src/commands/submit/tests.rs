use muster_proto::v1::RunSpec;

use super::*;

fn read(lines: &str) -> anyhow::Result<Batch> {
    Batch::parse(Script::parse("job.sh", format!("#!/bin/sh\n{lines}\ntrue\n"))?)
}

fn flags(options: &str) -> Vec<String> {
    read(&format!("#SBATCH {options}")).unwrap().job.unwrap().flags()
}

#[test]
fn options_ask_for_what_they_do_in_slurm() {
    for (options, flag) in [
        ("-t 90", "--time-limit=90m"),
        ("-t 1:01", "--time-limit=2m"),
        ("--time 2-", "--time-limit=2880m"),
        ("--time=1-2:03", "--time-limit=1563m"),
        ("--mem=4000 # a comment", "--memory=4000MiB"),
        ("--mem-per-cpu=2gb -n3 -c 2", "--memory=12288MiB"),
        ("--gres=gpu", "--gpus=1"),
        ("-N2 -G 8 --cpus-per-gpu 3", "--cpus=12"),
        ("--job 'two words'", "--name=two words"),
        ("-a 0-9%2", "--max-parallel=2"),
        ("--signal=B:SIGUSR1", "--warn=10@60s"),
        ("-d afterok:a:b,afterany:c", "--after-any=c"),
    ] {
        assert!(flags(options).contains(&flag.to_owned()), "{options} gave {:?}", flags(options));
    }
}

#[test]
fn a_refusal_names_the_line_and_what_to_write() {
    for (lines, words) in [
        ("#SBATCH -C a100", "line 2: #SBATCH -C: Muster has no --constraint: choose nodes with `#MUSTER --label"),
        ("\n#SBATCH --gres=gpu:a100:2", "line 3: #SBATCH --gres=gpu:a100:2: leave the model a100 out, ask for 2"),
        ("#SBATCH --switches=1", "does not read this"),
        ("#SBATCH --me=1", "does not read this"),
        ("#SBATCH --mem=0", "write the size"),
        ("#SBATCH -d singleton", "write afterok:ID"),
        ("#SBATCH -N 2 -n 3", "write --ntasks-per-node"),
        ("#SBATCH -N 2 -n 8", "ask for one on each"),
        ("#SBATCH -N 2\nmpirun ./a", "line 3: MPI cannot"),
        ("#SBATCH -c 1\ntime srun ./a", "line 3: srun needs Slurm"),
        ("#SBATCH -c 1\necho 'a; srun b' # or; srun\ncd . && A=1 srun ./a", "line 4: srun needs Slurm"),
        ("#SBATCH\u{a0}--gres=gpu:2", "line 2 has a no-break space"),
        ("#MUSTER --cpus many", "line 2: invalid value 'many'"),
        ("#MUSTER other.sh", "line 2: unexpected argument"),
        ("#MUSTER --name 'a", "a quote is not closed"),
    ] {
        let refusal = format!("{:#}", read(lines).err().expect(lines));
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn an_amount_for_each_cpu_follows_a_flag_that_changes_the_cpus() {
    let job = read("#SBATCH --mem-per-cpu=1M").unwrap().job.unwrap();
    for (before, after) in [(1 << 20, 4 << 20), (3 << 20, 3 << 20)] {
        let mut resources = [("CPU".into(), 4.0), ("memory".into(), f64::from(before))].into();
        job.rescale(&mut resources);
        assert_eq!(resources["memory"], f64::from(after));
    }
}

/// `MUSTER_TEST_SEEDS` makes it a fuzzer.
#[test]
fn any_directives_are_refused_in_one_line_or_give_a_launcher_that_sh_can_read() {
    const OPTIONS: &str = "-t -c -n -N -G -a -d -o -e -J -p -D -w --mem --mem-per-cpu --mem-per-gpu --gres --signal --export \
        --cpus-per-gpu --gpus-per-task --ntasks-per-node --open-mode --requeue -- - -é";
    const PIECES: &str = "0 1 2 4 16 1048576 4294967295 99999999999999999999 - : , % %j %3a %x %% G gpu: USR1 @ afterok: \
        ALL = é ' \" \\ $( ` ; # a/b";
    let (options, pieces) = (Vec::from_iter(OPTIONS.split_whitespace()), Vec::from_iter(PIECES.split_whitespace()));
    let seeds = std::env::var("MUSTER_TEST_SEEDS").map_or(3000, |count| count.parse().unwrap());
    let (mut launchers, mut accepted) = (tempfile::NamedTempFile::new().unwrap(), 0);
    for seed in 0..seeds {
        let mut rng = fastrand::Rng::with_seed(seed);
        let lines = String::from_iter((0..rng.usize(1..4)).map(|_| {
            let value = String::from_iter((0..rng.usize(1..4)).map(|_| *rng.choice(&pieces).unwrap()));
            let value = if rng.bool() { shlex::try_quote(&value).unwrap().into_owned() } else { value };
            format!("#SBATCH {} {value}\n", rng.choice(&options).unwrap())
        }));
        match read(&lines) {
            Err(error) => assert!(!format!("{error:#}").contains('\n'), "seed {seed}: {error:#}"),
            Ok(Batch { script, job }) => {
                // No value may become a flag of its own, or the script's name.
                assert!(job.iter().flat_map(Job::flags).all(|it| it.starts_with("--") && it.contains('=')), "{lines}");
                let mut spec = RunSpec { name: lines, ..RunSpec::default() };
                launcher::install(&mut spec, &script, job.as_ref(), Vec::new()).unwrap();
                std::io::Write::write_all(&mut launchers, spec.tools.unwrap().variables["MUSTER_START"].as_bytes())
                    .unwrap();
                accepted += 1;
            }
        }
    }
    assert!(accepted > seeds / 20, "only {accepted} were accepted");
    assert!(std::process::Command::new("sh").arg("-n").arg(launchers.path()).status().unwrap().success());
}
