//! Members finding each other, and making one group and never two.
//!
//! - A group is founded only when **every** listed member has answered, none is in a group, and their lists agree. So
//!   each sees the same, and the same one founds it: the one with data, or else the first.
//! - After that the group's own record says who is a member. `--members` only says where to look.
//! - A data directory belongs to one address, which is checked before it may vote. So is that it is no old copy.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use muster_common::id::Id;
use muster_common::rate::RateLimit;
use muster_common::{Address, Time, text};
use muster_proto::store::{Introduction, MemberRecord, MembersRecord, Voters};
use openraft::LogIdOptionExt;
use tonic::{Code, Status};

use super::member::{Introductions, Member, Preference};
use super::types::*;
use crate::store::Format;

const PAUSE: Duration = Duration::from_millis(50);
const FEWEST: usize = 3;

/// What a member that is in no group does next.
#[derive(Debug, PartialEq)]
enum Step {
    Wait(String),
    Found(Vec<MemberRecord>, Format),
    /// The leader sends it all that it needs.
    Join,
}

impl Member {
    /// Returns once this member may start Raft.
    pub(super) async fn form(&self) -> anyhow::Result<MemberId> {
        let mut patience = Patience::new();
        let identity = match self.log.identity() {
            Some(known) if self.store.group_id().is_some() => self.resume_as(known, &mut patience).await?,
            known => self.begin(known, &mut patience).await?,
        };
        let identity = MemberRecord { is_preferred: self.preference != Preference::Ordinary, ..identity };
        let id = self.identity.get_or_init(|| identity).id;
        while self.store.group_id().is_none() {
            match self.introduce_all(self.listed.iter().cloned()).await.next_step(&self.introduction())? {
                Step::Wait(reason) => patience.wait(&reason).await,
                Step::Join => break,
                Step::Found(members, format) => {
                    let voters = vec![Voters { ids: members.iter().map(|member| member.id).collect() }];
                    let members = members.into_iter().map(|member| (member.id, member)).collect();
                    let members = members_of(MembersRecord { members, voters })?;
                    let group_id = Id::<8, 'g'>::random().to_string();
                    self.store.blocking(move |store| store.found(group_id, members, format)).await?;
                    tracing::info!(members = %self.listed, "founded the group");
                }
            }
        }
        Ok(id)
    }

    /// For a member of a group. Names can lag behind machines, so it waits until its own leads here.
    async fn resume_as(&self, known: MemberRecord, patience: &mut Patience) -> anyhow::Result<MemberRecord> {
        let belonging = format!("the data directory belongs to the member at {}", known.address);
        let address = known.address.parse().ok().filter(|address| self.listed.contains(address));
        let address = address.with_context(|| format!("{belonging}, which --members must list"))?;
        loop {
            let found = match self.introduce(&address).await {
                Ok(other) if other.process == self.process => break,
                Ok(other) if other.member.as_ref().is_some_and(|member| member.id == known.id) => bail!(
                    "{belonging}, which is running. A copy cannot be a member: give this GCS an empty --data-dir, and \
                     it catches up from the others"
                ),
                Ok(_) => "leads to another GCS",
                Err(_) => "does not answer",
            };
            patience.wait(&format!("{belonging}, and that address {found}; check its name, and --listen")).await;
        }
        self.introduce_members().await;
        let stored = self.log.end().max(self.store.applied().last_log_id.next_index());
        let acknowledged = self.heard.lock().acknowledged.get(&known.id).copied().unwrap_or_default();
        if stored >= acknowledged {
            return Ok(known);
        }
        tracing::warn!(
            "the data directory is an old copy, which lacks {} that this member acknowledged; it joins as a new \
             member, and votes once a leader has brought it up to date",
            text::count((acknowledged - stored) as usize, "write")
        );
        self.take_new_identity(&address).await
    }

    /// For a GCS that is in no group yet.
    async fn begin(&self, known: Option<MemberRecord>, patience: &mut Patience) -> anyhow::Result<MemberRecord> {
        loop {
            match (self.find_self().await?, &known) {
                (Some(address), Some(known)) if known.address == address.to_string() => return Ok(known.clone()),
                (Some(address), _) => return self.take_new_identity(&address).await,
                (None, _) => {
                    patience.wait("none of --members leads to this GCS yet; check them against --listen").await
                }
            }
        }
    }

    /// Which address leads to this very process, whatever it listens on.
    async fn find_self(&self) -> anyhow::Result<Option<Address>> {
        let all = self.introduce_all(self.listed.iter().cloned()).await;
        let own =
            Vec::from_iter(all.answers().filter(|(_, it)| it.process == self.process).map(|(address, _)| address));
        if let [first, second, ..] = own[..] {
            bail!("--members lists this GCS twice, as {first} and as {second}");
        }
        let is_left_out = own.is_empty() && all.answers().count() == self.listed.len();
        ensure!(!is_left_out, "--members must list this GCS too, and {} are all others", self.listed);
        Ok(own.first().copied().cloned())
    }

    async fn take_new_identity(&self, address: &Address) -> anyhow::Result<MemberRecord> {
        let identity = MemberRecord { id: fastrand::u64(1..), address: address.to_string(), ..MemberRecord::default() };
        self.log.save_identity(identity.clone()).await?;
        Ok(identity)
    }

    /// Says why there is no leader, for as long as there is none. Fails if there never can be one for this member.
    pub(super) async fn keep_diagnosing(&self) -> anyhow::Error {
        let mut complaints = RateLimit::every(Duration::from_secs(30));
        let mut was_adrift = false;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let is_adrift = !self.has_leader();
            let is_still_adrift = was_adrift && is_adrift;
            was_adrift = is_adrift;
            if is_still_adrift {
                match self.introduce_members().await.why_no_leader(&self.introduction()) {
                    Ok(reason) if complaints.allows(Time::now()) => tracing::warn!("there is no leader: {reason}"),
                    Ok(_) => {}
                    Err(error) => return error,
                }
            }
        }
    }
}

impl Introductions {
    fn failures(&self) -> String {
        let failures = self.0.iter().filter_map(|(address, answer)| Some((address, answer.as_ref().err()?)));
        failures.map(|(address, status)| format!("{address} ({})", status.message())).join(", ")
    }

    /// Of two that disagree neither can know which is wrong, so only one that most disagree with gives up.
    fn outvoted_by(&self, disagrees: impl Fn(&Result<Introduction, Status>) -> bool) -> Option<String> {
        let others = Vec::from_iter(self.0.iter().filter(|(_, answer)| disagrees(answer)).map(|(address, _)| address));
        (others.len() > self.0.len() / 2).then(|| others.iter().join(" and "))
    }

    fn check_token(&self) -> anyhow::Result<()> {
        match self.outvoted_by(|answer| answer.as_ref().is_err_and(|status| status.code() == Code::Unauthenticated)) {
            Some(others) => {
                bail!("{others} hold another token: give every member the same MUSTER_TOKEN or --token-file")
            }
            None => Ok(()),
        }
    }

    fn next_step(&self, own: &Introduction) -> anyhow::Result<Step> {
        self.check_token()?;
        if let Some((address, _)) = self.answers().find(|(_, other)| other.group_id.is_some()) {
            ensure!(
                !own.has_own_data,
                "the data directory holds a cluster of its own, and {address} is a member of another: to join that one, \
                 give this GCS an empty --data-dir"
            );
            return Ok(Step::Join);
        }
        ensure!(self.0.len() >= FEWEST, "a new group needs {FEWEST} or more --members, or it could not lose one");
        let differs = |other: &Introduction| other.listed != own.listed;
        if let Some((address, other)) = self.answers().find(|(_, other)| differs(other)) {
            let (ours, theirs) = (own.listed.join(","), other.listed.join(","));
            let disagreement = format!("--members is {ours} here, and {theirs} at {address}: give each the same list");
            ensure!(self.outvoted_by(|answer| answer.as_ref().is_ok_and(differs)).is_none(), disagreement);
            return Ok(Step::Wait(disagreement));
        }
        let with_data = Vec::from_iter(self.answers().filter(|(_, it)| it.has_own_data).map(|(address, _)| address));
        if let [first, second, ..] = with_data[..] {
            let conflict = format!(
                "{first} and {second} both hold a cluster's data: keep one, and give the others a new --data-dir"
            );
            ensure!(!own.has_own_data, conflict);
            return Ok(Step::Wait(conflict));
        }
        let members = Vec::from_iter(self.answers().filter_map(|(_, other)| other.member.clone()));
        if members.len() < self.0.len() {
            return Ok(Step::Wait(format!("a new group waits for all of its members: {}", self.failures())));
        }
        let founder = with_data.first().map_or_else(|| own.listed[0].clone(), ToString::to_string);
        let is_founder = own.member.as_ref().is_some_and(|member| member.address == founder);
        if !is_founder {
            return Ok(Step::Wait(format!("{founder} is about to found the group")));
        }
        let newest = self.answers().map(|(address, other)| (Format::newest_of_peer(other.newest_format), address));
        let (shared, oldest) = newest.min_by_key(|(format, _)| *format).expect("all have answered");
        Ok(match own.format {
            Some(format) if format > shared => {
                Step::Wait(format!("the data has format {format}, which {oldest} cannot read: upgrade that member"))
            }
            _ => Step::Found(members, Format::shared_with(shared)),
        })
    }

    fn why_no_leader(&self, own: &Introduction) -> anyhow::Result<String> {
        self.check_token()?;
        let is_foreign = |other: &Introduction| {
            let both_have_joined = own.group_id.is_some() && other.group_id.is_some();
            both_have_joined && other.group_id != own.group_id
        };
        if let Some(others) = self.outvoted_by(|answer| answer.as_ref().is_ok_and(is_foreign)) {
            bail!(
                "the data directory is of another cluster than {others}: to join theirs, give this GCS an empty --data-dir"
            );
        }
        let own_record = own.member.clone().unwrap_or_default();
        let leader = self.answers().find(|(_, other)| other.leads_term.is_some() && !is_foreign(other));
        Ok(match leader {
            Some((_, leader)) if !leader.member_ids.contains(&own_record.id) => {
                format!("this GCS is not a member; `muster members add {}` makes it one", own_record.address)
            }
            Some((address, _)) => format!("{address} leads, but does not reach this member"),
            None => {
                let is_voter = |(_, other): &(_, &Introduction)| {
                    let is_listed = other.member.as_ref().is_some_and(|member| other.member_ids.contains(&member.id));
                    other.group_id.is_some() && is_listed && !is_foreign(other)
                };
                let (voters, all) = (self.answers().filter(is_voter).count(), self.0.len());
                let failures = self.failures();
                let unreachable = if failures.is_empty() { failures } else { format!("; cannot reach {failures}") };
                let is_new = self.answers().map(|(_, other)| other.applied).max() == Some(1);
                let advice = if voters > all / 2 {
                    "That is a majority, and they go on electing; their disks or links may be slow"
                } else if is_new {
                    "The group is new, and has yet to store anything; `muster members` names any that is sick"
                } else {
                    "If a majority is lost for good, see `muster members recover --help`"
                };
                format!("{voters} of {all} members are here with their data{unreachable}. {advice}")
            }
        })
    }
}

/// Pauses, and says why once the wait has become long.
struct Patience {
    since: Time,
    complaints: RateLimit,
}

impl Patience {
    fn new() -> Self {
        Self { since: Time::now(), complaints: RateLimit::every(Duration::from_secs(10)) }
    }

    async fn wait(&mut self, reason: &str) {
        let is_long = Time::now() - self.since > Duration::from_secs(2);
        if is_long && self.complaints.allows(Time::now()) {
            tracing::warn!("waiting: {reason}");
        }
        tokio::time::sleep(if is_long { 5 * PAUSE } else { PAUSE }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_members() -> [Introduction; 3] {
        let listed = ["a:1", "b:1", "c:1"].map(String::from);
        [0, 1, 2].map(|index| Introduction {
            member: Some(MemberRecord { id: index as u64, address: listed[index].clone(), is_preferred: false }),
            listed: listed.to_vec(),
            ..Introduction::default()
        })
    }

    /// What each does, in a word. Those that are `away` do not answer.
    fn steps(members: &[Introduction; 3], away: &[usize]) -> [&'static str; 3] {
        let answers = members.iter().enumerate().map(|(index, member)| {
            let answer = if away.contains(&index) { Err(Status::unavailable("away")) } else { Ok(member.clone()) };
            (member.member.as_ref().unwrap().address.parse().unwrap(), answer)
        });
        let introductions = Introductions(answers.collect());
        members.each_ref().map(|own| match introductions.next_step(own) {
            Ok(Step::Wait(_)) => "wait",
            Ok(Step::Found(..)) => "found",
            Ok(Step::Join) => "join",
            Err(_) => "refuse",
        })
    }

    #[test]
    fn exactly_one_founds_a_group_and_only_when_all_agree() {
        let mut members = new_members();
        assert_eq!(steps(&members, &[]), ["found", "wait", "wait"]);
        assert_eq!(steps(&members, &[2]), ["wait"; 3], "the one that is away may have the data");
        members[2].has_own_data = true;
        assert_eq!(steps(&members, &[]), ["wait", "wait", "found"]);
        members[1].has_own_data = true;
        assert_eq!(steps(&members, &[]), ["wait", "refuse", "refuse"]);

        let mut members = new_members();
        members[1].listed[2] = "d:1".into();
        assert_eq!(steps(&members, &[]), ["wait", "refuse", "wait"]);

        let mut members = new_members();
        members[2].group_id = Some("old".into());
        members[1].has_own_data = true;
        assert_eq!(steps(&members, &[])[..2], ["join", "refuse"], "empty disks make no second group");
    }

    #[test]
    fn a_group_is_founded_in_a_format_that_all_can_read() {
        let founding = |newest_formats: [Option<u32>; 3], founders_format| {
            let mut members = new_members();
            members.iter_mut().zip(newest_formats).for_each(|(member, newest)| member.newest_format = newest);
            members[0].format = founders_format;
            let answers =
                members.iter().map(|it| (it.member.as_ref().unwrap().address.parse().unwrap(), Ok(it.clone())));
            match Introductions(answers.collect()).next_step(&members[0]).unwrap() {
                Step::Found(_, format) => Some(format),
                _ => None,
            }
        };
        assert_eq!(founding([Some(3), Some(3), Some(4)], None), Some(Format::V3));
        assert_eq!(founding([Some(3), Some(3), None], None), Some(Format::V2));
        assert_eq!(founding([Some(3), Some(3), None], Some(3)), None);
    }
}
