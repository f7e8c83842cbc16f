//! What owners have had: from their accounts, and for days that are over from the store.

use itertools::Itertools;
use muster_common::{Time, require};
use muster_proto::store::DayRecord;
use muster_proto::v1::{GetUsageRequest, OwnerUsage};
use prost::Message;
use tonic::Status;

use super::lookup::{Catalog, unreadable};
use crate::runs::history::Expired;
use crate::runs::leases::{DAYS, Day, Tally};
use crate::store::cold::Direction;

const ROWS_PER_ROUND: usize = 4096;

impl Catalog {
    pub fn usage(
        &self,
        GetUsageRequest { since_at_ms, until_at_ms }: GetUsageRequest,
        now: Time,
    ) -> Result<Vec<OwnerUsage>, Status> {
        if (since_at_ms, until_at_ms) == (0, 0) {
            return Ok(self.hot.usage.describe(now));
        }
        require!(until_at_ms == 0 || since_at_ms < until_at_ms, "--since must be before --until");
        // A period that ends at midnight does not touch the day that begins then.
        let (first, last) = (
            Day::at_ms(since_at_ms).max(Day::oldest_kept(now)),
            Day::at_ms(until_at_ms.wrapping_sub(1)).min(Day::of(now)),
        );
        let keys = first.key("")..Day(last.0 + 1).max(first).key("");
        let rows = self.cold.scan(DAYS, keys, Direction::Ascending).map_err(unreadable)?;
        let days = rows.filter_map_ok(|(key, row)| {
            let (day, owner) = Day::of_key(&key)?;
            Some((day, owner.into(), Tally::restore(DayRecord::decode(row).ok()?)))
        });
        days.process_results(|days| self.hot.usage.describe_days(first..=last, days, now)).map_err(unreadable)
    }

    pub fn expired_usage(&self, now: Time) -> Result<Option<Expired>, Status> {
        let rows = self.cold.scan(DAYS, ..Day::oldest_kept(now).key(""), Direction::Ascending).map_err(unreadable)?;
        let rows: Vec<_> =
            rows.take(ROWS_PER_ROUND).map_ok(|(key, _)| (DAYS, key)).try_collect().map_err(unreadable)?;
        Ok((!rows.is_empty()).then(|| Expired { rows, ..Expired::default() }))
    }
}
