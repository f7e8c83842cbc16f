//! What a lease's commands have been told since its launch. It is a state and no queue, so it cannot grow.

use crate::ledger::Adjustment;
use crate::shim::protocol::Order;

#[derive(Clone, Copy, Default)]
pub struct Orders {
    warnings: u8,
    has_notice: bool,
    time_limit_ms: Option<u64>,
    /// By signal, a count that wraps.
    signals: [u8; 32],
}

impl Orders {
    pub fn adjust(&mut self, adjustment: Adjustment) {
        match adjustment {
            Adjustment::Warn => self.warnings = self.warnings.wrapping_add(1),
            Adjustment::WarnAndStop => self.has_notice = true,
            Adjustment::TimeLimit(ms) => self.time_limit_ms = Some(ms),
        }
    }

    pub fn signal(&mut self, number: u32) {
        self.signals.get_mut(number as usize).into_iter().for_each(|count| *count = count.wrapping_add(1));
    }

    /// What the next command of a batch counts as having had: a signal was meant only for the one before.
    pub fn for_next_command(self) -> Self {
        Self { signals: self.signals, ..Self::default() }
    }

    /// What a shim that has had `sent` must still be told.
    pub fn beyond(self, sent: Self) -> impl Iterator<Item = Order> {
        let changes = [
            self.time_limit_ms.filter(|_| self.time_limit_ms != sent.time_limit_ms).map(Order::SetTimeLimit),
            (self.warnings != sent.warnings).then_some(Order::Warn(())),
            (self.has_notice != sent.has_notice).then_some(Order::WarnAndStop(())),
        ];
        let signals = (0..32).filter(move |number| self.signals[*number] != sent.signals[*number]);
        changes.into_iter().flatten().chain(signals.map(|number| Order::Signal(number as u32)))
    }
}
