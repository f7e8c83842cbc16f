//! The outcome of each caller's latest change, so that a call that is repeated takes effect once.

use std::collections::{BTreeMap, HashMap};

use anyhow::Context;
use bytes::Bytes;
use muster_common::{Invalid, require};
use muster_proto::store::ReceiptRecord;
use muster_proto::v1::CallId;
use prost::Message;

use crate::store::{KV_RECEIPTS, Write};

/// A call is repeated within minutes, and only by a caller that was waiting for it. The one idle for longest is forgotten.
const MAX_CALLERS: usize = 20_000;
const CALLER_BYTES: usize = 16;

#[derive(Default)]
pub struct Receipts {
    by_caller: HashMap<Bytes, ReceiptRecord>,
    by_age: BTreeMap<u64, Bytes>,
}

pub fn check(call: &CallId) -> Result<(), Invalid> {
    require!(call.caller.len() == CALLER_BYTES, "a call's `caller` is {CALLER_BYTES} random bytes");
    Ok(())
}

impl Receipts {
    pub fn restore(rows: BTreeMap<Bytes, Bytes>) -> anyhow::Result<Self> {
        let mut receipts = Self::default();
        for (caller, row) in rows {
            let receipt = ReceiptRecord::decode(row).context("a stored receipt is damaged")?;
            receipts.by_age.insert(receipt.age, caller.clone());
            receipts.by_caller.insert(caller, receipt);
        }
        Ok(receipts)
    }

    /// `None` for a call that is new. Nobody waits for the outcome of one that its caller has gone on from.
    pub fn outcome_of(&self, call: &CallId) -> Option<u64> {
        self.by_caller.get(&call.caller).filter(|latest| latest.number >= call.number).map(|latest| latest.outcome)
    }

    /// Returns what must be stored with the call's own writes.
    pub fn add(&mut self, call: &CallId, outcome: u64) -> Vec<Write> {
        // A slice of the request would keep its whole value in memory.
        let caller = Bytes::copy_from_slice(&call.caller);
        let age = self.by_age.last_key_value().map_or(0, |(newest, _)| newest + 1);
        let receipt = ReceiptRecord { number: call.number, outcome, age };
        let mut writes = vec![Write::put(KV_RECEIPTS, caller.clone(), receipt.encode_to_vec())];
        if let Some(earlier) = self.by_caller.insert(caller.clone(), receipt) {
            self.by_age.remove(&earlier.age);
        }
        self.by_age.insert(age, caller);
        if self.by_age.len() > MAX_CALLERS
            && let Some((_, idlest)) = self.by_age.pop_first()
        {
            self.by_caller.remove(&idlest);
            writes.push(Write::delete(KV_RECEIPTS, idlest));
        }
        writes
    }
}
