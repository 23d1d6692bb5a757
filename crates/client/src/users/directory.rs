//! Looks up callers for a daemon, where the directory (NSS, and LDAP behind it) may fail or hang.
//!
//! A failure is never taken for an answer: the last good answer stands in for a while, and without
//! one the request is refused. Each look-up has a thread of its own, and a user has one look-up at
//! a time, so one that hangs holds up neither the runtime nor any other user.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::{Gid, Group, Uid, User, getgrouplist};
use tokio::sync::watch;

use crate::failure::LOOK_UP_FAILED;
use weir_protocol::{Code, Error};

/// How long a request waits for the directory. LDAP clients commonly take a few seconds to try
/// another server.
const TIMEOUT: Duration = Duration::from_secs(8);
/// How long a request waits if an earlier answer can stand in.
const TIMEOUT_IF_CACHED: Duration = Duration::from_secs(1);
/// An earlier answer stands in for this long: enough for most outages, yet a removed user does not
/// stay for days.
const CACHED_FOR: Duration = Duration::from_secs(3600);
/// Some NSS modules report an outage as "not found". So a user stays in a group that has vanished
/// altogether for this long, before the group is taken to have been deleted.
const VANISHED_GROUP_KEPT_FOR: Duration = Duration::from_secs(900);

/// What an NSS module leaves in `errno` when it cannot reach its server, or cannot do its work.
const OUTAGE_ERRORS: [Errno; 11] = [
    Errno::EIO,
    Errno::EAGAIN,
    Errno::ETIMEDOUT,
    Errno::ECONNREFUSED,
    Errno::ECONNRESET,
    Errno::EHOSTUNREACH,
    Errno::ENETUNREACH,
    Errno::EPIPE,
    Errno::ENOMEM,
    Errno::EMFILE,
    Errno::ENFILE,
];

static NAMES: Lookups<u32, Option<String>> = Lookups::new();
static GROUPS: Lookups<String, Vec<Membership>> = Lookups::new();

/// A user's name, or the number for a user who has never had a name.
pub async fn look_up_name(uid: Uid) -> Result<String, Error> {
    if uid.is_root() {
        return Ok(super::ROOT.into());
    }
    if uid == Uid::effective() {
        return super::own_name();
    }
    let name = NAMES
        .get(uid.as_raw(), read_name)
        .await
        .map_err(|cause| failure(format!("uid {uid}"), cause))?;
    Ok(name.unwrap_or_else(|| uid.to_string()))
}

/// The names of a user's groups. A user who has no account on this machine is in none.
pub async fn look_up_groups(name: &str) -> Result<Vec<String>, Error> {
    let memberships = GROUPS
        .get(name.into(), |name, earlier| read_groups(name, earlier))
        .await;
    let memberships =
        memberships.map_err(|cause| failure(format!("the groups of user {name}"), cause))?;
    Ok(memberships
        .into_iter()
        .map(|membership| membership.name)
        .collect())
}

pub(super) fn failure(what: String, cause: impl Display) -> Error {
    let host = crate::home::host_name();
    let hint = "try again, or ask an administrator to check the user directory (LDAP, SSSD) there";
    Error::new(
        Code::Unavailable,
        format!("{LOOK_UP_FAILED} {what} on {host}: {cause}"),
        hint,
    )
}

/// The cause when a known user is not found, which is how some NSS modules report an outage.
const VANISHED: &str = "the directory no longer knows this user";

fn read_name(uid: &u32, earlier: Option<Option<String>>) -> Result<Option<String>, String> {
    let user = User::from_uid(Uid::from_raw(*uid)).map_err(|cause| cause.desc())?;
    if user.is_none() && earlier.flatten().is_some() {
        return Err(VANISHED.into());
    }
    Ok(user.map(|user| user.name))
}

#[derive(Clone)]
struct Membership {
    gid: Gid,
    name: String,
    /// Since when the directory has not known the group.
    vanished_at: Option<Instant>,
}

fn read_groups(name: &str, earlier: Option<Vec<Membership>>) -> Result<Vec<Membership>, String> {
    let earlier = earlier.unwrap_or_default();
    let Some(user) = User::from_name(name).map_err(|cause| cause.desc())? else {
        return if earlier.is_empty() {
            Ok(Vec::new())
        } else {
            Err(VANISHED.into())
        };
    };
    let mut memberships = Vec::new();
    for gid in group_ids(&user).map_err(|cause| cause.desc())? {
        if let Some(name) = read_group_name(gid)? {
            memberships.push(Membership {
                gid,
                name,
                vanished_at: None,
            });
        }
    }
    // An outage may just leave groups out. The user has really left a group only if the directory
    // still knows it.
    for old in earlier {
        let is_listed = memberships.iter().any(|new| new.gid == old.gid);
        if is_listed || read_group_name(old.gid)?.is_some() {
            continue;
        }
        let vanished_at = old.vanished_at.unwrap_or_else(Instant::now);
        if vanished_at.elapsed() < VANISHED_GROUP_KEPT_FOR {
            memberships.push(Membership {
                vanished_at: Some(vanished_at),
                ..old
            });
        }
    }
    Ok(memberships)
}

/// The ids of a user's groups. This blocks for as long as the directory takes.
pub fn group_ids(user: &User) -> Result<Vec<Gid>, Errno> {
    let name = CString::new(user.name.as_str()).map_err(|_| Errno::EINVAL)?;
    // glibc's `getgrouplist` never fails. It returns the groups that it did find, and leaves the
    // module's `errno`.
    Errno::clear();
    let ids = getgrouplist(&name, user.gid)?;
    let left_behind = Errno::last();
    if OUTAGE_ERRORS.contains(&left_behind) {
        return Err(left_behind);
    }
    // Some modules leave ENOENT in an outage, as does every machine without nscd. But then the user
    // has gone too.
    User::from_name(&user.name)?.ok_or(Errno::ENOENT)?;
    Ok(ids)
}

fn read_group_name(gid: Gid) -> Result<Option<String>, String> {
    // The library reports `errno`, which a module that fails may leave as it was.
    Errno::clear();
    match Group::from_gid(gid) {
        Ok(group) => Ok(group.map(|group| group.name)),
        // getgrgid_r(3) lists the first as a way to say "not found". The second means a group with
        // more members than the library will read. Neither passes, so neither may lock the user
        // out.
        Err(Errno::ENOENT | Errno::ERANGE) => Ok(None),
        Err(cause) => Err(cause.desc().into()),
    }
}

/// Asks the directory, given the last good answer.
type Read<K, V> = fn(&K, Option<V>) -> Result<V, String>;

/// The look-ups of one kind, by user: the last good answer, and the look-up that is running.
struct Lookups<K, V>(Mutex<BTreeMap<K, Entry<V>>>);

struct Entry<V> {
    last_good: Option<(V, Instant)>,
    running: Option<Running<V>>,
    is_failing: bool,
}

#[derive(Clone)]
struct Running<V> {
    began: tokio::time::Instant,
    result: watch::Receiver<Option<Result<V, String>>>,
}

impl<K: Clone + Display + Ord + Send + Sync, V: Clone + Send + Sync> Lookups<K, V> {
    const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn with_entry<T>(&self, key: &K, work: impl FnOnce(&mut Entry<V>) -> T) -> T {
        let mut entries = self.0.lock().expect("no holder panics");
        work(entries.entry(key.clone()).or_insert(Entry {
            last_good: None,
            running: None,
            is_failing: false,
        }))
    }

    async fn get(&'static self, key: K, read: Read<K, V>) -> Result<V, String> {
        let cached = self.with_entry(&key, |entry| entry.last_good.clone());
        let cached = cached
            .filter(|(_, at)| at.elapsed() < CACHED_FOR)
            .map(|(answer, _)| answer);
        let timeout = if cached.is_some() {
            TIMEOUT_IF_CACHED
        } else {
            TIMEOUT
        };
        let result = self.wait_for(&key, read, timeout).await;
        let was_failing = self.with_entry(&key, |entry| {
            std::mem::replace(&mut entry.is_failing, result.is_err())
        });
        if let Err(cause) = &result
            && !was_failing
        {
            tracing::warn!(user = %key, cause, "the user directory has failed");
        }
        result.or_else(|cause| cached.ok_or(cause))
    }

    async fn wait_for(
        &'static self,
        key: &K,
        read: Read<K, V>,
        timeout: Duration,
    ) -> Result<V, String> {
        let mut running = self.with_entry(key, |entry| self.join_or_start(key, entry, read))?;
        let finished = running.result.wait_for(Option::is_some);
        match tokio::time::timeout_at(running.began + timeout, finished).await {
            Ok(Ok(result)) => result.clone().expect("it was waited for"),
            _ => Err("the directory does not answer".into()),
        }
    }

    fn join_or_start(
        &'static self,
        key: &K,
        entry: &mut Entry<V>,
        read: Read<K, V>,
    ) -> Result<Running<V>, String> {
        if let Some(running) = &entry.running {
            return Ok(running.clone());
        }
        let (sender, result) = watch::channel(None);
        let key = key.clone();
        let earlier = entry.last_good.clone().map(|(answer, _)| answer);
        let look_up = move || {
            let result = read(&key, earlier);
            self.with_entry(&key, |entry| {
                entry.running = None;
                if let Ok(answer) = &result {
                    entry.last_good = Some((answer.clone(), Instant::now()));
                }
            });
            sender.send_replace(Some(result));
        };
        std::thread::Builder::new()
            .name("directory".into())
            .spawn(look_up)
            .map_err(|cause| cause.to_string())?;
        let running = Running {
            began: tokio::time::Instant::now(),
            result,
        };
        entry.running = Some(running.clone());
        Ok(running)
    }
}
