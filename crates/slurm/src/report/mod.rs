//! What the commands that report have in common.

pub mod account_fields;
pub mod columns;
pub mod filter;
pub mod job_fields;
pub mod layout;
pub mod listings;
pub mod node_fields;
pub mod records;
pub mod states;

use std::borrow::Cow;
use std::io::{self, Write};

use weir_api::text::printable;

pub type Text<'a> = Cow<'a, str>;

pub fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(line))
}

pub fn text<'a>(value: impl ToString) -> Text<'a> {
    value.to_string().into()
}

pub fn or_null(value: Option<&str>) -> Text<'_> {
    value.filter(|value| !value.is_empty()).unwrap_or("(null)").into()
}

/// The user's number on this machine, if they have one.
pub fn uid_of(user: &str) -> Option<u32> {
    nix::unistd::User::from_name(user).ok().flatten().map(|user| user.uid.as_raw()).or(user.parse().ok())
}

/// The name and number of the user's first Unix group.
pub fn unix_group_of(user: &str) -> (String, u32) {
    let group = || nix::unistd::Group::from_gid(nix::unistd::User::from_name(user).ok()??.gid).ok()?;
    group().map_or((user.into(), 0), |group| (group.name, group.gid.as_raw()))
}

/// A name for a name or a number.
pub fn user_named(word: &str) -> String {
    word.parse().map_or(word.into(), |uid| weir_api::users::name_of(nix::unistd::Uid::from_raw(uid)))
}

/// Who the cluster takes us for, which after `weir login` need not be who this machine does.
pub async fn me(client: &mut weir_api::Client) -> Result<String, weir_api::Error> {
    Ok(client.cluster().await?.user)
}
