//! NVIDIA GPUs, as NVML lists them and `CUDA_VISIBLE_DEVICES` narrows them.

use std::time::Duration;

use muster_common::text;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;

/// A card, as NVML has it.
pub(super) enum Card {
    Whole {
        uuid: String,
    },
    /// In MIG mode, with the UUID of each slice.
    Sliced {
        uuid: String,
        slices: Vec<String>,
    },
    /// Fallen off the bus, or not this account's to use.
    Unusable(String),
}

/// A whole card, or a slice of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Device {
    /// As a command's `CUDA_VISIBLE_DEVICES` should name it.
    pub name: String,
    pub uuid: String,
    pub is_slice: bool,
    /// `None` if it was only declared by a flag.
    pub card: Option<CardFacts>,
}

impl Device {
    /// One that only a flag says is there.
    pub fn declared(name: String) -> Self {
        Self { uuid: name.clone(), name, ..Self::default() }
    }
}

/// Of the card that a device is, or is a slice of.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardFacts {
    pub uuid: String,
    /// NVML's.
    pub index: u32,
    pub model: String,
    pub memory: u64,
    /// Cards that NVLink joins have the same number. 0: it has no link.
    pub island: u32,
}

pub fn open_nvml() -> Result<Nvml, NvmlError> {
    // The unversioned name is installed only with the development files.
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

#[derive(Debug, Default, PartialEq)]
pub struct Devices {
    pub found: Vec<Device>,
    pub source: String,
    /// What is wrong with each card that is left out.
    pub faults: Vec<String>,
    /// The entries of `CUDA_VISIBLE_DEVICES`.
    listed: Vec<String>,
}

impl Devices {
    pub fn detect() -> Self {
        const PATIENCE: Duration = Duration::from_secs(30);
        let (answer, answered) = std::sync::mpsc::channel();
        std::thread::spawn(move || answer.send(Self::ask_nvml()).is_ok());
        answered.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            let failure = format!("NVML has not answered in {}; reload the raylet once it does", text::span(PATIENCE));
            Self { source: failure.clone(), faults: vec![failure], ..Self::default() }
        })
    }

    fn ask_nvml() -> Self {
        let mut facts = Vec::new();
        let cards = open_nvml().and_then(|nvml| {
            let card = |index| read_card(&nvml, index).unwrap_or_else(|error| Card::Unusable(error.to_string()));
            facts = read_facts(&nvml);
            Ok(Vec::from_iter((0..nvml.device_count()?).map(card)))
        });
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let mut devices = Self::among(cards.as_deref().unwrap_or_default(), visible.as_deref());
        for device in &mut devices.found {
            let index = cards.iter().flatten().position(|card| card.devices().iter().any(|it| it.uuid == device.uuid));
            device.card = facts.iter().find(|facts| Some(facts.index as usize) == index).cloned();
        }
        match cards {
            Ok(_) => devices,
            Err(NvmlError::LibloadingError(_)) => Self { source: "no NVIDIA driver".into(), ..devices },
            Err(error) => {
                let failure = format!("NVML failed: {error}");
                Self { source: failure.clone(), faults: vec![failure], ..devices }
            }
        }
    }

    /// As in CUDA, the list ends at the first entry that names no device. A UUID may be cut to a unique start.
    pub(super) fn among(cards: &[Card], visible: Option<&str>) -> Self {
        let entries = visible.unwrap_or_default().split(',').map(str::trim).take_while(|entry| !entry.is_empty());
        let listed = Vec::from_iter(entries.map(str::to_owned));
        let (wanted, source) = match visible {
            Some(_) => (listed.clone(), "NVML and CUDA_VISIBLE_DEVICES"),
            None => ((0..cards.len()).map(|index| index.to_string()).collect(), "NVML"),
        };
        let mut devices = Self { source: source.into(), listed, ..Self::default() };
        // CUDA passes over a card that it cannot use whole, so the indexes after one are not NVML's.
        let indexes_agree = cards.iter().all(|card| matches!(card, Card::Whole { .. }));
        for entry in wanted {
            let mut named = match entry.parse::<usize>().map(|index| cards.get(index)) {
                Ok(Some(Card::Unusable(cause))) => {
                    devices.faults.push(format!("GPU {entry} is left out: {cause}"));
                    continue;
                }
                Ok(card) => card.map(Card::devices).unwrap_or_default(),
                Err(_) => with_uuid(cards, &entry),
            };
            if named.is_empty() || named.iter().any(|new| devices.found.iter().any(|old| old.uuid == new.uuid)) {
                break;
            }
            if indexes_agree {
                named[0].name = entry;
            }
            devices.found.extend(named);
        }
        devices
    }

    /// Names that no device has, for when a flag asks for more than were found.
    pub fn spare_names(&self) -> impl Iterator<Item = String> {
        let indexes = (0..).map(|index: usize| index.to_string()).filter(|index| !self.listed.contains(index));
        self.listed.iter().cloned().chain(indexes).filter(|name| self.found.iter().all(|device| device.name != *name))
    }
}

impl Card {
    fn devices(&self) -> Vec<Device> {
        let device = |uuid: &String, is_slice| Device { name: uuid.clone(), uuid: uuid.clone(), is_slice, card: None };
        match self {
            Self::Whole { uuid } => vec![device(uuid, false)],
            Self::Sliced { slices, .. } => slices.iter().map(|uuid| device(uuid, true)).collect(),
            Self::Unusable(_) => Vec::new(),
        }
    }
}

/// The devices of the one card, or the one slice, whose UUID starts so.
fn with_uuid(cards: &[Card], start: &str) -> Vec<Device> {
    let is_named = |uuid: &str| uuid.to_lowercase().starts_with(&start.to_lowercase());
    let whole_cards =
        cards.iter().filter(|card| matches!(card, Card::Whole { uuid } | Card::Sliced { uuid, .. } if is_named(uuid)));
    let slices = cards.iter().flat_map(Card::devices).filter(|device| device.is_slice && is_named(&device.uuid));
    let mut matches = Vec::from_iter(whole_cards.map(Card::devices).chain(slices.map(|slice| vec![slice])));
    if matches.len() == 1 { matches.remove(0) } else { Vec::new() }
}

fn read_card(nvml: &Nvml, index: u32) -> Result<Card, NvmlError> {
    const MIG_ENABLED: u32 = 1;
    let card = nvml.device_by_index(index)?;
    let uuid = card.uuid()?;
    if !card.mig_mode().is_ok_and(|mode| mode.current == MIG_ENABLED) {
        return Ok(Card::Whole { uuid });
    }
    // The count is of the places for a slice, and some may be empty.
    let slices = (0..card.mig_device_count()?).filter_map(|place| card.mig_device_by_index(place).ok()?.uuid().ok());
    Ok(match Vec::from_iter(slices) {
        none if none.is_empty() => Card::Unusable("it is in MIG mode, and has no slices".into()),
        slices => Card::Sliced { uuid, slices },
    })
}

/// Of each card that answers.
fn read_facts(nvml: &Nvml) -> Vec<CardFacts> {
    let count = nvml.device_count().unwrap_or_default();
    let cards = Vec::from_iter((0..count).filter_map(|index| Some((index, nvml.device_by_index(index).ok()?))));
    let facts_of = |(index, card): &(u32, nvml_wrapper::Device)| {
        let is_linked = |(other, peer): &&(u32, nvml_wrapper::Device)| {
            other != index && matches!(card.p2p_status(peer, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok))
        };
        Some(CardFacts {
            uuid: card.uuid().ok()?,
            index: *index,
            model: card.name().unwrap_or_default(),
            memory: card.memory_info().map_or(0, |memory| memory.total),
            island: cards.iter().find(is_linked).map_or(0, |(first, _)| 1 + first.min(index)),
        })
    };
    cards.iter().filter_map(facts_of).collect()
}

impl CardFacts {
    /// What nodes are chosen by: `NVIDIA A100-SXM4-80GB` is `A100`, and `NVIDIA GeForce RTX 4090` is `RTX-4090`.
    pub fn labels(&self) -> [(&'static str, String); 2] {
        let words =
            Vec::from_iter(self.model.split([' ', '-']).filter(|it| !["NVIDIA", "Tesla", "GeForce"].contains(it)));
        let through_number = words.split_inclusive(|word| word.contains(|it: char| it.is_ascii_digit())).next();
        let gibibytes = (self.memory as f64 / f64::from(1 << 30)).round();
        [("gpu-model", through_number.unwrap_or_default().join("-")), ("gpu-memory", format!("{gibibytes}GiB"))]
    }
}
