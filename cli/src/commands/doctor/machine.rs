//! What a raylet would find, if this account started one here.

use std::path::Path;
use std::process::Command;

use clap::Parser;
use muster_common::text;
use muster_raylet::detect::Devices;

use super::{Check, Finding};
use crate::commands::installed_program;

pub const HERE: &str = "this machine";
pub const FOR_CGROUPS: &str = "Start the raylet as root, or in a systemd unit with Delegate=yes.";

pub fn check() -> Vec<Finding> {
    let mut findings = vec![programs(), cgroups(), accounts()];
    findings.extend(gpus(Devices::detect()));
    findings
}

fn programs() -> Finding {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let check = Check("versions", HERE);
    let is_the_same = |name: &str| {
        let printed = installed_program(name).ok().and_then(|path| Command::new(path).arg("--version").output().ok());
        printed.is_some_and(|printed| printed.stdout == format!("{name} {VERSION}\n").as_bytes())
    };
    match ["gcs", "raylet"].into_iter().find(|name| !is_the_same(name)) {
        None => check.ok(format!("muster, gcs and raylet are {VERSION}")),
        Some(name) => check.warning(
            format!("muster is {VERSION}, and no {name} of that release is beside it"),
            "Install Muster again.",
        ),
    }
}

fn cgroups() -> Finding {
    let check = Check("cgroups", HERE);
    match crate::raylet::Flags::parse_from(["raylet"]).settings.probe_cgroups() {
        Ok(version) => check.ok(format!("a raylet would give each command a cgroup ({version})")),
        Err(why) => check.warning(format!("a raylet that you start could not enforce --memory: {why}"), FOR_CGROUPS),
    }
}

fn accounts() -> Finding {
    Check("accounts", HERE).ok(match rustix::process::geteuid().is_root() {
        true => "a raylet that you start runs each command as its owner",
        false => "a raylet that you start runs only your commands; for other people's, start it as root",
    })
}

fn gpus(Devices { found, source, faults, .. }: Devices) -> Vec<Finding> {
    let check = Check("GPUs", HERE);
    if !faults.is_empty() {
        let advice = "Run nvidia-smi as the raylet's account. After an update of the driver, reboot.";
        return faults.into_iter().map(|fault| check.failed(fault, advice)).collect();
    }
    vec![match found.len() {
        0 if Path::new("/proc/driver/nvidia").exists() => check.warning(
            format!("NVIDIA's kernel module is loaded, but no GPU is found ({source})"),
            "Install libnvidia-ml.so.1, and unset CUDA_VISIBLE_DEVICES. A container needs --gpus all.",
        ),
        count => check.ok(format!("{} ({source})", text::count(count, "GPU"))),
    }]
}
