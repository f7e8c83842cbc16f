//! Starting on a store that this GCS or stock's has written.
//!
//! Loading only reads. Resuming then completes what was under way, and what stock left undone: it stores a death and
//! its consequences one by one, so its store may lack some of them.

use muster_gcs::store::{Contents, META, RESTORED_KEY};

use super::RayState;
use super::groups::Groups;
use super::step::{Step, Turn};

impl RayState {
    pub fn restore(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        self.load(contents, turn)?;
        let is_from_backup = contents.get(META, RESTORED_KEY).is_some();
        self.resume(is_from_backup, turn);
        Ok(())
    }

    /// Afterwards a snapshot shows what the last one that was stored did.
    pub fn load(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        let step = &mut Step::new(turn, &mut self.events);
        self.nodes.load(contents, step)?;
        self.workers.load(contents, step)?;
        self.jobs.load(contents, step)?;
        self.packages.load(contents);
        self.groups.load(contents)?;
        self.with_actors(turn, |actors, step| actors.load(contents, step))?;
        // Every hold on a package or a job is now counted, before any is given up.
        self.deliver_events(turn);
        Ok(())
    }

    fn resume(&mut self, is_from_backup: bool, turn: &mut Turn) {
        if is_from_backup {
            self.jobs.skip_ids_used_since_backup(turn);
        }
        self.jobs.resume(&mut Step::new(turn, &mut self.events));
        self.with_groups(turn, Groups::resume);
        for creator in self.groups.creators() {
            if !self.actors.is_living(&creator) {
                self.with_groups(turn, |groups, step| groups.on_actor_stopped(creator, step));
            }
        }
        self.with_actors(turn, |actors, step| actors.resume(is_from_backup, step));
        self.deliver_events(turn);

        // Last, when it is settled what each raylet is to keep.
        let (workers, bundles) = (self.actors.workers_by_node(), self.groups.bundles_by_node());
        self.nodes.resume(workers, bundles, &mut Step::new(turn, &mut self.events));
    }
}
