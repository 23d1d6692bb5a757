//! The group that a job goes to when it names none (R9).

use std::ffi::CString;

use nix::unistd::{Group, User, getgrouplist};
use weir_config::Config;

use crate::Account;

/// The first group in the configuration that lists the user, or else a group of their own.
pub fn default_group(config: &Config, account: &Account) -> String {
    let unix_groups = std::cell::LazyCell::new(|| unix_groups(account).unwrap_or_default());
    config.group_of_member(&account.name, |wanted| unix_groups.iter().any(|name| name == wanted))
}

fn unix_groups(account: &Account) -> Option<Vec<String>> {
    let user = User::from_uid(account.uid).ok()??;
    let ids = getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?;
    Some(ids.into_iter().filter_map(|id| Some(Group::from_gid(id).ok()??.name)).collect())
}
