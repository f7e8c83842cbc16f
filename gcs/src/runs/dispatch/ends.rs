//! Which runs' ends are durable. Ends are stored in the order of their times, so a moment and its ties say it all.

use std::collections::HashSet;

use muster_common::Time;
use muster_proto::v1::Run;

pub struct StoredEnds {
    latest_ms: u64,
    /// The runs that ended within that millisecond, and are stored. Others may not be yet.
    ties: HashSet<String>,
}

impl StoredEnds {
    pub fn before(start: Time) -> Self {
        Self { latest_ms: start.unix_ms(), ties: HashSet::new() }
    }

    /// Takes any change of a run, once it is durable.
    pub fn add(&mut self, run: &Run) {
        if run.ended_at_ms > self.latest_ms {
            *self = Self::before(Time::from_unix_ms(run.ended_at_ms));
        }
        if run.ended_at_ms == self.latest_ms {
            self.ties.insert(run.id.clone());
        }
    }

    /// True too of a run that has not ended.
    pub fn covers(&self, run: &Run) -> bool {
        run.ended_at_ms < self.latest_ms || self.ties.contains(&run.id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_in_the_same_millisecond_as_a_stored_one_is_not_taken_for_stored() {
        let runs = [("running", 0), ("old", 5), ("first", 20), ("tie", 20), ("later", 21)]
            .map(|(id, ended_at_ms)| Run { id: id.into(), ended_at_ms, ..Run::default() });
        let mut ends = StoredEnds::before(Time::from_unix_ms(10));
        ends.add(&runs[2]);
        ends.add(&runs[0]);
        assert_eq!(runs.each_ref().map(|run| ends.covers(run)), [true, true, true, false, false]);
        ends.add(&runs[4]);
        assert!(runs.iter().all(|run| ends.covers(run)));
    }
}
