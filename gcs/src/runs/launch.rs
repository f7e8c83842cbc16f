//! What a node is told in order to start a replica.

use muster_proto::v1::Launch;

use super::Run;

impl Run {
    pub(super) fn launch(&self, rank: usize) -> Launch {
        let ours = self.variables(rank).into_iter().map(|(name, value)| (name.to_owned(), value));
        let theirs = self.env.iter().flat_map(|env| (**env).clone());
        Launch {
            command: self.spec.command.clone(),
            env: ours.chain(theirs).collect(),
            cwd: self.spec.cwd.clone(),
            caller_dir: self.spec.caller_dir.clone(),
            time_limit_ms: self.spec.time_limit_ms,
            attached: self.spec.attached,
        }
    }

    /// A gang gets what `torch.distributed` and Lightning read. Each replica sees only its own GPUs, so to them it is
    /// a node with one process.
    fn variables(&self, rank: usize) -> Vec<(&'static str, String)> {
        let mut variables = vec![("MUSTER_RUN_ID", self.id.to_string()), ("MUSTER_ATTEMPT", self.attempt.to_string())];
        if let (Some(replicas), Some(placement)) = (self.spec.replicas, &self.placement) {
            variables.extend(["RANK", "NODE_RANK", "GROUP_RANK"].map(|name| (name, rank.to_string())));
            variables.extend([
                ("WORLD_SIZE", replicas.to_string()),
                ("LOCAL_RANK", "0".into()),
                ("LOCAL_WORLD_SIZE", "1".into()),
                ("MASTER_ADDR", placement.master_host.clone()),
                ("MASTER_PORT", placement.master_port.to_string()),
            ]);
        }
        variables
    }
}
