//! The resource limits that an account gets at a login, from the files that limits.conf(5) describes.

use itertools::Itertools;
use nix::unistd::{Gid, Group, User};
use rustix::process::{Resource, Rlimit, getrlimit};

/// Each with what its unit is worth.
const ITEMS: [(&str, Resource, u64); 13] = [
    ("as", Resource::As, 1024),
    ("core", Resource::Core, 1024),
    ("cpu", Resource::Cpu, 60),
    ("data", Resource::Data, 1024),
    ("fsize", Resource::Fsize, 1024),
    ("locks", Resource::Locks, 1),
    ("memlock", Resource::Memlock, 1024),
    ("msgqueue", Resource::Msgqueue, 1),
    ("nofile", Resource::Nofile, 1),
    ("nproc", Resource::Nproc, 1),
    ("rtprio", Resource::Rtprio, 1),
    ("sigpending", Resource::Sigpending, 1),
    ("stack", Resource::Stack, 1024),
];

/// How closely a line is meant for the account. A closer one wins, and among equals the later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    Everyone,
    Group,
    User,
}

/// Only those that the files set. It blocks.
pub fn of(user: &User, groups: &[Gid]) -> Vec<(Resource, Rlimit)> {
    let more = std::fs::read_dir("/etc/security/limits.d").into_iter().flatten().flatten().map(|entry| entry.path());
    let more = more.filter(|path| path.extension().is_some_and(|extension| extension == "conf")).sorted();
    let files = std::iter::once("/etc/security/limits.conf".into()).chain(more);
    let is_within = |range: &str, id: u32| match range.split_once(':') {
        Some(("", only)) => only.parse() == Ok(id),
        Some((low, high)) => low.parse().is_ok_and(|low| (low..=high.parse().unwrap_or(u32::MAX)).contains(&id)),
        None => false,
    };
    let is_member = |name: &str| Group::from_name(name).ok().flatten().is_some_and(|it| groups.contains(&it.gid));
    let matching = |domain: &str| match domain.strip_prefix('@') {
        Some(group) => (is_within(group, user.gid.as_raw()) || is_member(group)).then_some(Match::Group),
        None if domain == "*" => Some(Match::Everyone),
        None => (domain == user.name || is_within(domain, user.uid.as_raw())).then_some(Match::User),
    };
    read(&files.flat_map(std::fs::read_to_string).join("\n"), matching)
}

fn read(text: &str, matching: impl Fn(&str) -> Option<Match>) -> Vec<(Resource, Rlimit)> {
    let lines = text.lines().filter_map(|line| line.split('#').next()?.split_whitespace().collect_tuple());
    let lines = lines.filter_map(|(domain, kind, item, value)| Some((matching(domain)?, kind, item, value)));
    let lines = Vec::from_iter(lines.sorted_by_key(|(closeness, ..)| *closeness));
    let limit_of = |(name, resource, unit): (&str, Resource, u64)| {
        let mut limit = None;
        for (_, kind, _, value) in lines.iter().filter(|(_, _, item, _)| item.eq_ignore_ascii_case(name)) {
            let value = match (value.parse::<u64>(), *value) {
                (Ok(number), _) => Some(number.saturating_mul(unit)),
                (_, "unlimited" | "infinity" | "-1") if resource == Resource::Nofile => getrlimit(resource).maximum,
                (_, "unlimited" | "infinity" | "-1") => None,
                _ => continue,
            };
            let Rlimit { current, maximum } = limit.get_or_insert_with(|| getrlimit(resource));
            match *kind {
                "soft" => *current = value,
                "hard" => *maximum = value,
                _ => (*current, *maximum) = (value, value),
            }
        }
        let Rlimit { current, maximum } = limit?;
        Some((resource, Rlimit { current: current.into_iter().chain(maximum).min(), maximum }))
    };
    ITEMS.into_iter().filter_map(limit_of).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_line_wins_and_a_soft_limit_stays_within_the_hard_one() {
        let text =
            "ann soft nofile 900 # hers\n@lab hard nofile 500\n* - nofile 100\nbob - nproc 5\n* - memlock unlimited";
        let domains = [("ann", Match::User), ("@lab", Match::Group), ("*", Match::Everyone)];
        let limits = read(text, |domain| domains.iter().find(|(name, _)| *name == domain).map(|(_, it)| *it));
        let both = |value| Rlimit { current: value, maximum: value };
        assert_eq!(limits, [(Resource::Memlock, both(None)), (Resource::Nofile, both(Some(500)))]);
    }
}
