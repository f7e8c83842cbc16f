//! Taking groups back from the store, and carrying on from whichever phase each was in.

use muster_gcs::store::Contents;
use muster_proto::ray::PlacementGroupTableData;
use muster_proto::ray::placement_group_table_data::PlacementGroupState as GroupState;

use super::group::{Group, Progress, node_of};
use crate::ids::{GroupId, JobId};
use crate::state::{GROUPS, State, Turn};

impl State {
    pub(in crate::state) fn restore_groups(&mut self, contents: &mut Contents, turn: &mut Turn) -> anyhow::Result<()> {
        for mut record in contents.take_records::<PlacementGroupTableData>(GROUPS)? {
            let id = GroupId::parse(&record.placement_group_id)?;
            if record.state() == GroupState::Removed {
                self.groups.archive(id, &record, record.placement_group_creation_timestamp_ms as u64, turn);
                continue;
            }
            // Stock may not have stored the end of the group's job, or the loss of a node.
            record.creator_job_dead |= JobId::parse(&record.creator_job_id).is_ok_and(|job| self.jobs.has_ended(&job));
            let lost =
                record.bundles.iter_mut().filter(|bundle| node_of(bundle).is_none_or(|node| !self.is_alive(&node)));
            lost.for_each(|bundle| bundle.node_id.clear());
            self.groups.enrol(id, Group { progress: Progress::Idle, ..Group::new(record)? });
            self.resume_group(id, turn);
            self.remove_if_abandoned(id, turn);
        }
        Ok(())
    }

    /// Stock does not store that a group's creator has died.
    pub(in crate::state) fn resume_groups(&mut self, turn: &mut Turn) {
        for (creator, _) in self.groups.by_creator.clone() {
            if !self.actors.is_living(&creator) {
                self.groups_lose_actor(creator, turn);
            }
        }
    }

    fn resume_group(&mut self, id: GroupId, turn: &mut Turn) {
        let group = &self.groups.live[&id];
        let placed = group.placed();
        let is_whole = group.is_whole();
        match group.record.state() {
            GroupState::Created if is_whole => {}
            GroupState::Pending if placed.is_empty() => self.queue_group(id),
            // Committing a bundle twice is harmless.
            GroupState::Prepared | GroupState::Rescheduling if !placed.is_empty() => self.commit(id, placed, turn),
            _ => self.conclude(id, turn),
        }
    }
}
