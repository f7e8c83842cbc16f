//! The Unix account that a command runs as.
//!
//! A shim stays root, so that its command can neither signal it nor leave its cgroup. It takes on the account's rights
//! for all that it does with the owner's files, which also keeps an NFS server that squashes root content.

use std::ffi::CString;
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use muster_common::text;
use muster_proto::v1::Submitter;
use nix::unistd::{User, getgrouplist};
use rustix::process::{Gid, Resource, Rlimit, Uid, getegid, geteuid, getgroups, setrlimit};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::account_limits;
use super::protocol::Identity;

const LOOK_UP_DEADLINE: Duration = Duration::from_secs(10);
/// A change of groups, or the removal of an account, takes effect within this long.
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const DEFAULT_FIRST_UID: u32 = 1000;
/// The accounts that systemd makes for services, and `nobody`.
const RESERVED_UIDS: RangeInclusive<u32> = 61184..=65535;

pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub home: PathBuf,
    pub shell: PathBuf,
    groups: Vec<Gid>,
    limits: Vec<(Resource, Rlimit)>,
    is_a_persons: bool,
}

/// A shim serves one owner, so it remembers one look-up.
#[derive(Default)]
pub struct Accounts(Option<(String, Option<Arc<Account>>, Instant)>);

impl Accounts {
    /// `None` stands for the raylet's own account. The error says why the command may run as none.
    pub async fn choose(&mut self, identity: &Identity) -> anyhow::Result<Option<Arc<Account>>> {
        let (own, shown) = (geteuid(), text::excerpt(&identity.owner));
        let is_ones_own = |account: &Arc<Account>| account.uid == own;
        if let Some(name) = &identity.run_as {
            let shared = self.find(name).await?.with_context(|| format!("it has no account {name}, for --run-as"))?;
            return Ok(Some(shared).filter(|account| !is_ones_own(account)));
        }
        let may_stand_in = matches!(identity.submitter(), Submitter::Cluster | Submitter::Unspecified);
        if may_stand_in && (!own.is_root() || identity.owner.is_empty()) {
            return Ok(None);
        }
        match self.find(&identity.owner).await? {
            None if may_stand_in => Ok(None),
            None => bail!("it has no account {shown}: add one there, or start its raylet with --run-as"),
            Some(account) if identity.submitter() == Submitter::User && !account.is_a_persons => {
                bail!("{shown} is a system account there, which only an admin's token may run as")
            }
            Some(account) if is_ones_own(&account) => Ok(None),
            Some(account) => {
                ensure!(
                    own.is_root(),
                    "its raylet is not root, so cannot run as {shown}: start it as root, or with --run-as"
                );
                Ok(Some(account))
            }
        }
    }

    async fn find(&mut self, name: &str) -> anyhow::Result<Option<Arc<Account>>> {
        if let Some((known, account, at)) = &self.0
            && known == name
            && at.elapsed() < REMEMBERED_FOR
        {
            return Ok(account.clone());
        }
        let (wanted, (answer, answered)) = (name.to_owned(), tokio::sync::oneshot::channel());
        // Not on the runtime's threads, which it waits for when it ends.
        std::thread::Builder::new().spawn(move || answer.send(Account::look_up(&wanted)).is_ok())?;
        let found = tokio::time::timeout(LOOK_UP_DEADLINE, answered).await;
        let found = found.map_or_else(|_| bail!("no answer came in {}", text::span(LOOK_UP_DEADLINE)), |it| it?);
        let account = found.with_context(|| format!("it cannot look up the account {}", text::excerpt(name)))?;
        Ok(self.0.insert((name.into(), account.map(Arc::new), Instant::now())).1.clone())
    }
}

impl Account {
    /// It blocks, for as long as LDAP does.
    pub fn look_up(name: &str) -> anyhow::Result<Option<Self>> {
        // Some directories ignore case, and `Ann` must not become `ann`.
        let Some(user) = User::from_name(name)?.filter(|user| user.name == name) else { return Ok(None) };
        let groups = getgrouplist(&CString::new(name)?, user.gid)?;
        let uid = user.uid.as_raw();
        Ok(Some(Self {
            limits: account_limits::of(&user, &groups),
            is_a_persons: uid >= first_persons_uid().max(1) && !RESERVED_UIDS.contains(&uid),
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(user.gid.as_raw()),
            groups: groups.iter().map(|group| Gid::from_raw(group.as_raw())).collect(),
            name: user.name,
            home: user.dir,
            shell: user.shell,
        }))
    }

    pub fn limits_processes(&self) -> bool {
        self.limits.iter().any(|(resource, limit)| *resource == Resource::Nproc && limit.current.is_some())
    }

    /// Gives this thread the account's rights, and no others, until the result is dropped.
    pub fn assume(&self) -> io::Result<Assumed> {
        let assumed = Assumed { gid: getegid(), groups: getgroups()? };
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        set_thread_res_uid(None, self.uid, None)?;
        Ok(assumed)
    }

    /// Makes the account the command's for good. The thread that spawns it must have assumed the account.
    #[allow(unsafe_code, reason = "the standard library sets neither limits nor groups for a child")]
    pub fn hand_to(&self, command: &mut Command) {
        let (uid, gid, limits) = (self.uid, self.gid, self.limits.clone());
        let become_account = move || {
            set_thread_res_uid(None, Uid::ROOT, None)?;
            // As at a login, a limit that the kernel refuses is left as it is.
            limits.iter().for_each(|(resource, limit)| _ = setrlimit(*resource, *limit));
            set_thread_res_gid(gid, gid, gid)?;
            Ok(set_thread_res_uid(uid, uid, uid)?)
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(become_account) };
    }
}

/// What a thread had before [`Account::assume`].
pub struct Assumed {
    gid: Gid,
    groups: Vec<Gid>,
}

impl Drop for Assumed {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::ROOT, None)
            .and_then(|()| set_thread_res_gid(None, self.gid, None))
            .and_then(|()| set_thread_groups(&self.groups));
        restored.expect("its real user is still root");
    }
}

fn first_persons_uid() -> u32 {
    let settings = std::fs::read_to_string("/etc/login.defs").unwrap_or_default();
    let set = settings.lines().find_map(|line| line.strip_prefix("UID_MIN")?.trim().parse().ok());
    set.unwrap_or(DEFAULT_FIRST_UID)
}
