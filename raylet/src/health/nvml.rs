//! Asking NVML after each device. A call can hang for as long as the driver does, so this has a thread of its own.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use tokio::sync::oneshot;

use crate::detect::{Device, open_nvml};
use crate::ledger::Reading;

/// Those after which NVIDIA's catalog calls for a reset of the GPU or of the machine. Others, such as 13, 31, 43, 45, 68
/// and 109, are a program's doing, and must not let one user take a device from all.
const HARDWARE_XIDS: [(u64, &str); 10] = [
    (48, "a double-bit ECC error"),
    (62, "its micro-controller halted"),
    (64, "a row of its memory could not be remapped"),
    (74, "an NVLink error"),
    (79, "it fell off the bus"),
    (95, "an uncontained memory error"),
    (119, "its GSP did not answer"),
    (120, "a GSP error"),
    (140, "an unrecovered ECC error"),
    (143, "it failed to initialise"),
];
/// An Xid leaves nothing that could be read again, so it counts for this long, or until the device has been reset.
const XID_COUNTS_FOR: Duration = Duration::from_mins(30);
/// While a device cannot be read, NVML is opened anew this often, since handles do not outlast a reset.
const REOPEN_PERIOD: Duration = Duration::from_secs(3);
const MOST_EVENTS: usize = 256;

pub struct Look {
    pub readings: Vec<Reading>,
    /// A device is missing or has another index, so CUDA's numbers are not those that the raylet found.
    pub are_indexes_unreliable: bool,
}

struct Watched {
    device: Device,
    xid: Option<(String, Instant)>,
    /// The count of uncorrectable errors that is no news. The driver sets it back when it resets the device.
    known_ecc_errors: Option<u64>,
    is_away: bool,
}

/// Answers each request with a look at all `devices`.
pub fn serve(devices: Vec<Device>, requests: &Receiver<oneshot::Sender<Look>>) {
    let watch = |device| Watched { device, xid: None, known_ecc_errors: None, is_away: false };
    let mut watched = Vec::from_iter(devices.into_iter().map(watch));
    loop {
        let (nvml, opened_at) = (open_nvml(), Instant::now());
        let events = nvml.as_ref().ok().and_then(|nvml| subscribe(nvml, &watched));
        while opened_at.elapsed() < REOPEN_PERIOD || !watched.iter().any(|it| it.is_away) {
            let Ok(answer) = requests.recv() else { return };
            events.iter().for_each(|events| take_events(events, &mut watched));
            let looks = Vec::from_iter(watched.iter_mut().map(|it| it.look(nvml.as_ref())));
            let are_indexes_unreliable = looks.iter().any(|(_, has_moved)| *has_moved);
            let _ =
                answer.send(Look { readings: looks.into_iter().map(|(it, _)| it).collect(), are_indexes_unreliable });
        }
    }
}

fn subscribe<'a>(nvml: &'a Nvml, watched: &[Watched]) -> Option<EventSet<'a>> {
    let cards = watched.iter().filter_map(|it| nvml.device_by_uuid(it.device.card.as_ref()?.uuid.as_str()).ok());
    let mut capable =
        cards.filter(|card| card.supported_event_types().is_ok_and(|it| it.contains(EventTypes::CRITICAL_XID_ERROR)));
    capable.try_fold(nvml.create_event_set().ok()?, |set, card| {
        card.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok()
    })
}

fn take_events(events: &EventSet, watched: &mut [Watched]) {
    for event in std::iter::from_fn(|| events.wait(0).ok()).take(MOST_EVENTS) {
        let (Some(XidError::Value(xid)), Ok(uuid)) = (event.event_data, event.device.uuid()) else { continue };
        let Some((_, meaning)) = HARDWARE_XIDS.iter().find(|(known, _)| *known == xid) else { continue };
        for it in watched.iter_mut().filter(|it| it.device.card.as_ref().is_some_and(|card| card.uuid == uuid)) {
            it.xid = Some((format!("Xid {xid}, {meaning}"), Instant::now()));
        }
    }
}

impl Watched {
    /// Also returns whether its index may have changed.
    fn look(&mut self, nvml: Result<&Nvml, &NvmlError>) -> (Reading, bool) {
        let found =
            nvml.map_err(ToString::to_string).and_then(|nvml| self.read(nvml).map_err(|error| error.to_string()));
        self.is_away = found.is_err();
        found.unwrap_or_else(|cause| {
            (Reading { fault: format!("NVML cannot read it: {cause}"), ..Reading::default() }, true)
        })
    }

    fn read(&mut self, nvml: &Nvml) -> Result<(Reading, bool), NvmlError> {
        let Some(known) = &self.device.card else { return Ok(Default::default()) };
        let card = nvml.device_by_uuid(known.uuid.as_str())?;
        let has_moved = card.index()? != known.index;
        let ecc_errors =
            if_supported(card.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?.unwrap_or(0);
        // NVML measures no use of a card that is in slices.
        let (utilization, memory) = match self.device.is_slice {
            true => (None, None),
            false => (if_supported(card.utilization_rates())?, if_supported(card.memory_info())?),
        };
        let known_ecc_errors =
            self.known_ecc_errors.insert(self.known_ecc_errors.unwrap_or(ecc_errors).min(ecc_errors));
        self.xid.take_if(|(_, at)| self.is_away || at.elapsed() > XID_COUNTS_FOR);
        let ecc = (ecc_errors > *known_ecc_errors).then(|| "it has an uncorrectable ECC error".into());
        let reading = Reading {
            fault: self.xid.clone().map(|(fault, _)| fault).or(ecc).unwrap_or_default(),
            utilization: utilization.map(|rates| f64::from(rates.gpu.min(100)) / 100.0),
            memory_used: memory.map_or(0, |memory| memory.used),
        };
        Ok((reading, has_moved))
    }
}

/// What a model, a driver or this account cannot measure is no fault of the device.
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NoPermission, NotSupported};
    match answer {
        Err(NotSupported | NoPermission | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        answer => answer.map(Some),
    }
}
