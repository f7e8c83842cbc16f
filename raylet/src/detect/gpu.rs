//! NVIDIA GPUs, as NVML lists them and `CUDA_VISIBLE_DEVICES` narrows them.

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

#[derive(Debug, Default, PartialEq)]
pub struct Devices {
    /// How many of `listed` exist.
    pub found: usize,
    pub source: String,
    /// As a command's `CUDA_VISIBLE_DEVICES` should name them.
    listed: Vec<String>,
}

impl Devices {
    pub fn detect() -> Self {
        // The unversioned name is installed only with the development files.
        let uuids = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().and_then(|nvml| {
            (0..nvml.device_count()?).map(|index| nvml.device_by_index(index)?.uuid()).collect::<Result<Vec<_>, _>>()
        });
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let devices = Self::among(uuids.as_deref().unwrap_or_default(), visible.as_deref());
        match uuids {
            Ok(_) => devices,
            Err(NvmlError::LibloadingError(_)) => Self { source: "no NVIDIA driver".into(), ..devices },
            Err(error) => Self { source: format!("NVML failed: {error}"), ..devices },
        }
    }

    /// As in CUDA, the list ends at the first entry that names no device. A UUID may be cut to a unique start.
    pub(super) fn among(uuids: &[String], visible: Option<&str>) -> Self {
        let Some(visible) = visible else {
            return Self { found: uuids.len(), source: "NVML".into(), listed: Vec::new() };
        };
        let listed = Vec::from_iter(
            visible.split(',').map(|entry| entry.trim().to_owned()).take_while(|entry| !entry.is_empty()),
        );
        let identify = |entry: &'_ String| {
            if let Ok(index) = entry.parse::<usize>() {
                return uuids.get(index).cloned();
            }
            let mut matches = uuids.iter().filter(|uuid| uuid.to_lowercase().starts_with(&entry.to_lowercase()));
            let slice = (entry.starts_with("MIG-") && !uuids.is_empty()).then_some(entry);
            matches.next().filter(|_| matches.next().is_none()).or(slice).cloned()
        };
        let mut seen = std::collections::HashSet::new();
        let found = listed.iter().map_while(identify).take_while(|uuid| seen.insert(uuid.clone())).count();
        Self { found, source: "NVML and CUDA_VISIBLE_DEVICES".into(), listed }
    }

    /// Names for `count` devices, even if a flag asks for more than were found.
    pub fn names(&self, count: usize) -> Vec<String> {
        let indexes = (0..).map(|index: usize| index.to_string()).filter(|index| !self.listed.contains(index));
        self.listed.iter().cloned().chain(indexes).take(count).collect()
    }
}
