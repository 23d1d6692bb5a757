//! `--export`.

use std::path::Path;

use nix::unistd::{Uid, User};
use weir_api::text::{OsText, own_environment};

/// What a login would set, and what leads Weir's commands to the cluster.
const ALWAYS: [&str; 7] = ["HOME", "USER", "LOGNAME", "SHELL", "LANG", "WEIR_HOME", "XDG_STATE_HOME"];
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn environment(export: Option<&str>) -> Vec<OsText> {
    let mut quote = None;
    let is_between = |c: char| {
        quote = if quote == Some(c) { None } else { quote.or(Some(c).filter(|c| "'\"".contains(*c))) };
        c == ',' && quote.is_none()
    };
    let items: Vec<_> = export.unwrap_or("ALL").split(is_between).collect();
    let mut entries = own_environment();
    if !items.iter().any(|item| item.eq_ignore_ascii_case("all")) {
        entries.retain(|entry| {
            entry.variable().starts_with(b"SLURM_")
                || ALWAYS.iter().chain(&items).any(|name| entry.variable() == name.as_bytes())
        });
        if let Ok(Some(user)) = User::from_uid(Uid::current()) {
            let (home, shell) = (user.dir.to_string_lossy(), user.shell.to_string_lossy());
            for (name, value) in
                [("HOME", &*home), ("USER", &user.name), ("LOGNAME", &user.name), ("SHELL", &shell)]
            {
                if entries.iter().all(|entry| entry.variable() != name.as_bytes()) {
                    set(&mut entries, name, value);
                }
            }
        }
        if !items.contains(&"PATH") {
            set(
                &mut entries,
                "PATH",
                &own_folder().map_or(USUAL_PATH.into(), |own| format!("{own}:{USUAL_PATH}")),
            );
        }
    }
    for (name, value) in items.iter().filter_map(|item| item.split_once('=')) {
        let unquoted = ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
        set(&mut entries, name, unquoted.unwrap_or(value));
    }
    entries
}

pub fn set(entries: &mut Vec<OsText>, name: &str, value: &str) {
    entries.retain(|entry| entry.variable() != name.as_bytes());
    entries.push(format!("{name}={value}").into());
}

/// Where this command was found, so that the job finds srun beside it.
fn own_folder() -> Option<String> {
    let (called, search) = (std::env::args_os().next()?, std::env::var_os("PATH").unwrap_or_default());
    let found = match Path::new(&called).components().count() {
        1 => std::env::split_paths(&search).map(|folder| folder.join(&called)).find(|path| path.exists())?,
        _ => called.into(),
    };
    Some(std::path::absolute(found).ok()?.parent()?.to_str()?.into())
}
