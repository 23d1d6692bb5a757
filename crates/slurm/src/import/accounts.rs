//! The file from `sacctmgr dump`, with lines such as `Account - 'physics':Fairshare=20`.

use std::collections::BTreeMap;

use super::{comment, quoted};
use crate::values;

/// These say nothing of sharing.
const BESIDE_THE_POINT: [&str; 7] = [
    "adminlevel",
    "coordinator",
    "defaultaccount",
    "defaultqos",
    "description",
    "organization",
    "qos",
];

#[derive(Default)]
struct Account {
    path: String,
    lines: Vec<String>,
    members: Vec<String>,
    lost: Vec<String>,
}

#[derive(Default)]
pub struct Accounts {
    list: Vec<Account>,
    places: BTreeMap<String, usize>,
    /// What the lines that follow are in. `None` is the root.
    parent: Option<usize>,
    /// Each user's default account.
    defaults: BTreeMap<String, String>,
}

impl Accounts {
    /// Its kind, and the rest.
    pub fn entry(line: &str) -> Option<(String, &str)> {
        let (kind, rest) = line.split_once('-')?;
        Some((kind.trim().to_lowercase(), rest.trim()))
            .filter(|(kind, _)| ["cluster", "parent", "account", "user"].contains(&kind.as_str()))
    }

    pub fn take(&mut self, line: &str) -> Result<(), String> {
        let (kind, rest) = Self::entry(line).ok_or("this is not a line of a dump")?;
        let mut is_quoted = false;
        let is_between = |c| {
            is_quoted ^= c == '\'';
            c == ':' && !is_quoted
        };
        let mut parts = rest.split(is_between);
        let unquoted = |text: &str| text.trim().trim_matches(['\'', '"']).to_owned();
        let name = unquoted(parts.next().unwrap_or_default());
        let settings: Vec<_> = parts
            .filter_map(|part| part.split_once('='))
            .map(|(key, value)| (key.trim().to_lowercase(), unquoted(value)))
            .collect();
        match kind.as_str() {
            "parent" if name == "root" => self.parent = None,
            "parent" => {
                self.parent = Some(
                    *self
                        .places
                        .get(&name)
                        .ok_or(format!("no earlier line has the account `{name}`"))?,
                )
            }
            "account" => self.add_account(name, settings)?,
            "user" => {
                self.defaults.extend(
                    settings
                        .iter()
                        .find(|(key, _)| key == "defaultaccount")
                        .map(|(_, account)| (name.clone(), account.clone())),
                );
                let Some(account) = self.parent.map(|parent| &mut self.list[parent]) else {
                    return Ok(());
                };
                let is_lost = |(key, value): &&(String, String)| {
                    !(BESIDE_THE_POINT.contains(&key.as_str())
                        || (key == "fairshare" && value == "1"))
                };
                account.lost.extend(
                    settings
                        .iter()
                        .filter(is_lost)
                        .map(|(key, value)| format!("{key}={value} of {name}")),
                );
                if !account.members.contains(&name) {
                    account.members.push(name);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_account(&mut self, name: String, settings: Vec<(String, String)>) -> Result<(), String> {
        let path = self.parent.map_or(name.clone(), |parent| {
            format!("{}/{name}", self.list[parent].path)
        });
        weir_protocol::text::check_group_name(&path).map_err(|error| error.message)?;
        if name.contains('/') || self.places.insert(name.clone(), self.list.len()).is_some() {
            return Err(format!("the account `{name}` is there twice, or has a `/`"));
        }
        let mut account = Account {
            path,
            ..Account::default()
        };
        for (key, value) in settings
            .into_iter()
            .filter(|(key, _)| !BESIDE_THE_POINT.contains(&key.as_str()))
        {
            // Slurm writes `parent` as the largest 31-bit number.
            match (
                key.as_str(),
                value
                    .parse::<u32>()
                    .ok()
                    .filter(|&number| number < i32::MAX as u32),
            ) {
                ("fairshare" | "share", Some(shares)) => {
                    account.lines.push(format!("weight = {shares}"))
                }
                ("grpjobs", Some(jobs)) => account.lines.push(format!("max_running = {jobs}")),
                ("maxjobs", Some(jobs)) => {
                    account.lines.push(format!("max_running_per_user = {jobs}"))
                }
                ("grptres", _) => {
                    let (kept, lost): (Vec<_>, Vec<_>) =
                        value.split(',').partition(|item| bound(item).is_some());
                    account.lines.push(format!(
                        "max = {{ {} }}",
                        kept.into_iter()
                            .filter_map(bound)
                            .collect::<Vec<_>>()
                            .join(", ")
                    ));
                    account
                        .lost
                        .extend(lost.into_iter().map(|item| format!("grptres {item}")));
                }
                _ => account.lost.push(format!("{key}={value}")),
            }
        }
        self.list.push(account);
        Ok(())
    }

    pub fn to_toml(&self) -> String {
        let (mut text, mut firsts) = (String::new(), BTreeMap::new());
        for Account {
            path,
            lines,
            members,
            lost,
        } in &self.list
        {
            members
                .iter()
                .for_each(|member| _ = firsts.entry(member).or_insert(path));
            let members: Vec<_> = members.iter().map(|member| quoted(member)).collect();
            text += &format!(
                "\n[groups.{}]\n{}members = [{}]\n",
                quoted(path),
                lines
                    .iter()
                    .map(|line| line.clone() + "\n")
                    .collect::<String>(),
                members.join(", ")
            );
            text += &if lost.is_empty() {
                String::new()
            } else {
                comment(&format!("Not carried over: {}", lost.join(", ")))
            };
        }
        for (user, path) in firsts {
            if let Some(default) = self
                .defaults
                .get(user)
                .filter(|&default| default != crate::report::records::account(path))
            {
                text += &comment(&format!(
                    "With no --account, {user} now gets {path}, the first group that lists them, and not {default}."
                ));
            }
        }
        text
    }
}

/// `cpu=64`, `mem=512G` or `gres/gpu=8`, as TOML.
fn bound(item: &str) -> Option<String> {
    match item.split_once('=')? {
        ("mem", size) => Some(format!("mem = \"{}M\"", values::mebibytes(size)?)),
        (name @ ("cpu" | "gres/gpu"), count) => Some(format!(
            "{} = {}",
            name.trim_start_matches("gres/"),
            count.parse::<u32>().ok()?
        )),
        _ => None,
    }
}
