//! The releases of Ray that this GCS can stand in for, and how they differ.
//!
//! The state machines and `proto/ray` speak the newest. What an older one does otherwise is a question here, and is
//! answered where a message enters or leaves.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;

/// Ray passes its GCS only the commit. Other patch releases are known by the package around the binary.
const COMMITS: [(Release, &str); 10] = [
    (Release::new(52, 0), "9527a555280fb9837ce73dabf01559c20656a456"),
    (Release::new(53, 0), "0de211850589aea71f842873bc32574c702ab492"),
    (Release::new(54, 1), "8768a329d23e43f6c6af095b33f64a08ee61cd80"),
    (Release::new(55, 0), "58af3fc5cad7e74001b3f89bffd9052a9e7aa2bb"),
    (Release::new(56, 1), "06729817574615e25afe8f20902b37660c2e6962"),
    (Release::new(57, 0), "4464bbb6e21bce4893ed3396b2e33996188d511d"),
    (Release::new(58, 2), "e9825a2c16c2d435e16ccce293a00250eba3dbb8"),
    (Release::new(59, 0), "dd83c3a703a5422d0b47f142cb380c6330817608"),
    (Release::new(60, 1), "359e4e7a2ab0d370f9ca2e2c5873c0056f70520b"),
    (Release::new(61, 0), "57eb4449db0fd947ffd304817e4e063bcf7adeb3"),
];

/// Ray 2.`minor`.`patch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    minor: u8,
    patch: u8,
}

impl Release {
    pub const OLDEST: Self = COMMITS[0].0;
    pub const NEWEST: Self = COMMITS[COMMITS.len() - 1].0;

    const fn new(minor: u8, patch: u8) -> Self {
        Self { minor, patch }
    }

    pub fn of_commit(commit: &str) -> anyhow::Result<Self> {
        let known = COMMITS.iter().find(|(_, known)| *known == commit);
        known.map(|(release, _)| *release).with_context(|| refusal(&format!("at commit {commit}")))
    }

    /// Empty for a patch release that is not listed.
    pub fn commit(self) -> &'static str {
        COMMITS.iter().find(|(release, _)| *release == self).map_or("", |(_, commit)| commit)
    }

    pub fn requires_token_by_default(self) -> bool {
        self.minor >= 61
    }

    /// Two earlier releases have the setting, but not all that a passive head needs.
    pub fn has_passive_heads(self) -> bool {
        self.minor >= 61
    }

    pub fn has_worker_events(self) -> bool {
        self.minor >= 58
    }

    /// Whether each channel's number, and each field of `PubMessage` after the key, is one higher.
    pub fn has_old_pubsub_numbers(self) -> bool {
        self.minor <= 56
    }

    /// Whether a group is kept in one GPU domain by the accelerator that it selects, rather than by a strategy.
    pub fn infers_gpu_domain(self) -> bool {
        self.minor == 56
    }

    pub fn has_one_pubsub_service(self) -> bool {
        self.minor <= 55
    }

    pub fn frees_bundles_singly(self) -> bool {
        self.minor <= 55
    }

    /// Whether `RAY_AUTH_MODE=k8s` is how Kubernetes is asked, with another verb and another token of the GCS's own.
    pub fn has_kubernetes_auth_mode(self) -> bool {
        self.minor <= 53
    }

    pub fn batches_sync_messages(self) -> bool {
        self.minor >= 53
    }

    /// A field of a group's record changed its type in 2.57.
    pub fn reads_records_of(self, other: Self) -> bool {
        (self.minor >= 57) == (other.minor >= 57)
    }
}

fn refusal(version: &str) -> String {
    format!("this is Ray {version}, and Muster's GCS speaks Ray {} to 2.{}", Release::OLDEST, Release::NEWEST.minor)
}

impl FromStr for Release {
    type Err = anyhow::Error;

    /// A vendor's build, such as `2.58.0+rh1`, counts as the release that it was made from.
    fn from_str(version: &str) -> anyhow::Result<Self> {
        let parse = || {
            let (minor, patch) = version.split('+').next()?.strip_prefix("2.")?.split_once('.')?;
            Some(Self::new(minor.parse().ok()?, patch.parse().ok()?))
        };
        let is_known = |release: &Self| (Self::OLDEST.minor..=Self::NEWEST.minor).contains(&release.minor);
        parse().filter(is_known).with_context(|| refusal(version))
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "2.{}.{}", self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patch_releases_and_vendors_builds_are_taken_and_others_are_told_the_range() {
        for (version, taken_as) in [("2.52.0", "2.52.0"), ("2.61.3", "2.61.3"), ("2.58.0+rh1", "2.58.0")] {
            assert_eq!(version.parse::<Release>().unwrap().to_string(), taken_as);
        }
        for version in ["2.51.2", "2.62.0", "3.0.0.dev0", "2.55.0rc1", ""] {
            assert!(version.parse::<Release>().unwrap_err().to_string().ends_with("speaks Ray 2.52.0 to 2.61"));
        }
    }
}
