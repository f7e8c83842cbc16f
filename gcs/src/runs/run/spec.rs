//! What a client asks to run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_common::labels::Term;
use muster_common::resources::{CPU, GPU};
use muster_common::{Gpus, Invalid, Resources, RunId, Selector, require, text};
use muster_proto::v1::{RunSpec, RunState, Strategy};
use prost::Message;

use super::input::{Input, shortened};
use super::shape::{Lane, NAME_LABEL, RunShape};
use crate::placement::Demand;

const MAX_SPEC_BYTES: usize = 256 << 10;
const MAX_REPLICAS: u32 = 4096;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_PRIORITY: i32 = 1_000_000;

/// A request with its defaults filled in.
pub struct Spec {
    /// Without the environment, which may hold secrets.
    pub(crate) shown: Arc<RunSpec>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) shape: RunShape,
    pub(crate) input: Option<Arc<Input>>,
    pub(crate) dependencies: Vec<Dependency>,
}

/// A run that another must wait for, as it was last seen.
#[derive(Clone, Copy)]
pub struct Dependency {
    pub id: RunId,
    pub state: RunState,
}

impl Spec {
    /// Applies the rules of admission. For an array, it takes time in proportion to the lines.
    pub fn parse(mut spec: RunSpec) -> Result<Self, Invalid> {
        let Some(array) = &mut spec.array else { return Self::with_input(spec, None) };
        require!(array.indexes.len() <= MAX_SPEC_BYTES, "a list of indexes can have at most 256 KiB");
        let input = Input::parse(array)?;
        let typed = shortened(std::mem::take(&mut array.indexes).trim());
        array.lines = String::new();
        let mut parsed = Self::with_input(spec, Some(Arc::new(input)))?;
        if !typed.is_empty() {
            Arc::make_mut(&mut parsed.shown).array.get_or_insert_default().indexes = typed;
        }
        Ok(parsed)
    }

    pub(crate) fn with_input(mut spec: RunSpec, input: Option<Arc<Input>>) -> Result<Self, Invalid> {
        if let Some(input) = &input {
            require!(spec.replicas.is_none(), "an array's tasks start one by one, so it cannot have replicas");
            spec.array.get_or_insert_default().indexes = input.summary();
            spec.attached = false;
        }
        require!(spec.after.len() <= MAX_DEPENDENCIES, "a run can come after at most {MAX_DEPENDENCIES} others");
        require!(spec.encoded_len() <= MAX_SPEC_BYTES, "a command and its environment can have at most 256 KiB");
        require!(spec.command.first().is_some_and(|program| !program.is_empty()), "the command is empty");
        let variables = spec.env.iter().flat_map(|(name, value)| [name, value]);
        let has_nul = spec
            .command
            .iter()
            .chain(variables)
            .chain([&spec.cwd, &spec.caller_dir, &spec.output])
            .chain(spec.terminal.as_ref().map(|terminal| &terminal.kind))
            .any(|text| text.contains('\0'));
        require!(!has_nul, "a command and its environment cannot hold a NUL");
        let is_variable = |name: &String| !name.is_empty() && !name.contains('=');
        require!(spec.env.keys().all(is_variable), "the name of an environment variable cannot be empty or hold `=`");
        require!(
            !spec.env.contains_key("CUDA_VISIBLE_DEVICES"),
            "CUDA_VISIBLE_DEVICES names the GPUs that the run is granted, so it cannot be set: ask with --gpus"
        );
        check_output(&spec.output, input.is_some())?;
        for (what, name) in
            [("a run's name", &spec.name), ("an owner's name", &spec.owner), ("a node's name", &spec.node)]
        {
            if !name.is_empty() {
                text::check_name(what, name)?;
            }
        }
        require!(
            spec.priority.abs_diff(0) <= MAX_PRIORITY as u32,
            "a priority is from -{MAX_PRIORITY} to {MAX_PRIORITY}"
        );
        check_input(&spec, input.is_some())?;
        let replicas = spec.replicas.unwrap_or(1);
        require!((1..=MAX_REPLICAS).contains(&replicas), "a run has from 1 to {MAX_REPLICAS} replicas, not {replicas}");
        require!(Strategy::try_from(spec.strategy).is_ok(), "there is no strategy {}", spec.strategy);
        if spec.strategy() == Strategy::Unspecified {
            spec.set_strategy(Strategy::Pack);
        }
        spec.resources.entry(CPU.into()).or_insert(1.0);
        Gpus::check_demand(Resources::parse(spec.resources.clone())?.get(GPU))?;
        Selector::parse(&spec.labels)?;
        Ok(Self { input, ..Self::admitted(spec) })
    }

    /// As the client named them.
    pub(crate) fn after(&self) -> &[String] {
        &self.shown.after
    }

    /// Names give way to ids, since a name can come to mean another run.
    pub fn set_dependencies(&mut self, mut dependencies: Vec<Dependency>) {
        dependencies.sort_by_key(|dependency| dependency.id);
        dependencies.dedup_by_key(|dependency| dependency.id);
        Arc::make_mut(&mut self.shown).after = dependencies.iter().map(|it| it.id.to_string()).collect();
        self.dependencies = dependencies;
    }

    /// Cannot fail: what some release admitted is not judged again.
    pub(crate) fn admitted(mut spec: RunSpec) -> Self {
        let mut selector = Selector::read(&spec.labels);
        if !spec.node.is_empty() {
            selector.0.push(Term::equal(NAME_LABEL.into(), spec.node.clone()));
        }
        let shape = RunShape {
            demand: Demand { resources: Resources::nearest(spec.resources.clone()), selector },
            replicas: spec.replicas.unwrap_or(1) as usize,
            strategy: spec.strategy(),
            time_limit: spec.time_limit_ms.map(Duration::from_millis),
            lane: Lane { priority: spec.priority, owner: spec.owner.as_str().into() },
        };
        Self { env: std::mem::take(&mut spec.env), shown: Arc::new(spec), shape, input: None, dependencies: Vec::new() }
    }
}

fn check_input(spec: &RunSpec, is_array: bool) -> Result<(), Invalid> {
    let flag = match (spec.stdin, &spec.terminal) {
        (_, Some(_)) => "--tty",
        (true, None) => "--stdin",
        (false, None) => return Ok(()),
    };
    require!(
        !is_array && spec.replicas.is_none_or(|count| count == 1),
        "{flag} feeds one command, not an array or a gang"
    );
    require!(spec.retries == 0, "{flag} cannot go with --retries, since input cannot be read twice");
    require!(spec.attached, "{flag} needs a client that stays attached, so the run can be neither detached nor rerun");
    require!(spec.terminal.is_none() || spec.output.is_empty(), "--tty cannot go with --output");
    Ok(())
}

/// A placeholder that is not filled in would have all runs share one file.
fn check_output(path: &str, is_array: bool) -> Result<(), Invalid> {
    require!(is_array || !path.contains("{task}"), "the output's path has {{task}}, but the run is not an array");
    let rest =
        ["{run}", "{task}", "{rank}", "{attempt}"].iter().fold(path.to_owned(), |path, name| path.replace(name, ""));
    let has_another = rest.contains('{') || ["%j", "%A", "%a", "%t", "%x"].iter().any(|slurms| rest.contains(slurms));
    require!(
        !has_another,
        "the output's path can have {{run}}, {{task}}, {{rank}} and {{attempt}}, and no other placeholder"
    );
    require!(!path.ends_with('/'), "the output's path must name a file, as in {}{{run}}.log", text::excerpt(path));
    Ok(())
}
