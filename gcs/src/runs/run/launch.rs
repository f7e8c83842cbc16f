//! What a node is told in order to start a replica, or a batch of tasks.

use muster_common::resources::GPU;
use muster_common::{Quantity, time};
use muster_proto::v1::Launch;

use super::Run;

/// How much of `lost_after` a node lets pass before it pauses. The rest allows for a clock that runs slow.
const PAUSE_SHARE: f64 = 0.9;

impl Run {
    pub(crate) fn launch(&self, rank: usize, attempt: u32) -> Launch {
        let ours = self.environment(rank, attempt).into_iter().map(|(name, value)| (name.to_owned(), value));
        let theirs = self.env.iter().flat_map(|env| (**env).clone());
        let names = [("{run}", self.id.to_string()), ("{rank}", rank.to_string()), ("{attempt}", attempt.to_string())];
        Launch {
            command: self.spec.command.clone(),
            env: ours.chain(theirs).collect(),
            cwd: self.spec.cwd.clone(),
            caller_dir: self.spec.caller_dir.clone(),
            time_limit_ms: self.spec.time_limit_ms,
            attached: self.spec.attached,
            stdin: self.spec.stdin,
            terminal: self.spec.terminal.clone(),
            owner: self.spec.owner.clone(),
            submitter: self.spec.submitter,
            tools: self.tools.as_deref().cloned(),
            warning: self.spec.warning,
            grace_ms: self.spec.grace_ms,
            tasks: Vec::new(),
            lost_after_ms: time::millis(self.lost_after),
            pause_after_ms: self.is_pausable().then(|| time::millis(self.lost_after.mul_f64(PAUSE_SHARE))),
            output: names.into_iter().fold(self.spec.output.clone(), |path, (name, value)| path.replace(name, &value)),
        }
    }

    /// A gang gets what `torch.distributed` and Lightning read. Each replica sees only its own GPUs, so to them it is
    /// a node.
    fn environment(&self, rank: usize, attempt: u32) -> Vec<(&'static str, String)> {
        let mut variables = vec![("MUSTER_RUN_ID", self.id.to_string()), ("MUSTER_ATTEMPT", attempt.to_string())];
        variables.extend((!self.spec.owner.is_empty()).then(|| ("MUSTER_OWNER", self.spec.owner.clone())));
        if let (Some(replicas), Some(placement)) = (self.spec.replicas, &self.placement) {
            variables.extend(["RANK", "NODE_RANK", "GROUP_RANK"].map(|name| (name, rank.to_string())));
            variables.extend([
                ("WORLD_SIZE", replicas.to_string()),
                ("MASTER_ADDR", placement.master_host.clone()),
                ("MASTER_PORT", placement.master_port.to_string()),
            ]);
            // With these set, Lightning would not start a process for each GPU.
            if self.shape.demand.resources.get(GPU) <= Quantity::ONE {
                variables.extend([("LOCAL_RANK", "0".into()), ("LOCAL_WORLD_SIZE", "1".into())]);
            }
        }
        variables
    }
}
