//! Moving a cluster to etcd, joining it there, and moving it back.

use std::path::Path;

use weir_protocol::{Code, Error};

use super::etcd::{Access, Etcd};
use super::key::{self, Key};
use super::shelf::{PATIENCE, Shelf, View};
use super::standby::catch_up;
use weir_store::Store;

pub fn etcd_is_behind() -> Error {
    let hint = "if etcd has lost its data, run `weir etcd leave --force` on the last leader, and start afresh from there under a new --etcd-prefix";
    Error::new(
        Code::Conflict,
        "etcd does not have the journal that this manager's store follows",
        hint,
    )
}

pub fn check_name(shelf: &Shelf, view: &View) -> Result<(), Error> {
    match &view.cluster {
        Some(name) if *name == shelf.name() => Ok(()),
        Some(_) => {
            let hint = "to join it, give --join what `weir etcd key` prints on one of its managers; or choose another --etcd-prefix";
            Err(Error::new(
                Code::Conflict,
                format!(
                    "etcd has a cluster under {} whose key this manager lacks",
                    shelf.prefix
                ),
                hint,
            ))
        }
        None => Err(etcd_is_behind()),
    }
}

/// Tries each member, and more than once.
async fn look(shelf: &Shelf, access: &Access, from: Option<u64>) -> Result<View, Error> {
    for _ in 0..2 * access.urls.len() {
        if let Ok(view) = shelf
            .view(from, PATIENCE * if from.is_some() { 10 } else { 1 })
            .await
        {
            return Ok(view);
        }
    }
    shelf.view(from, PATIENCE * 3).await
}

/// Makes the home a member, unless it is one. The first founds the cluster, with whatever its store has.
pub async fn enter(home: &Path, access: &Access) -> Result<Shelf, Error> {
    let (given, path) = (Key::load(home)?, home.join(weir_store::FILE));
    let mut shelf = Shelf {
        etcd: Etcd::new(access)?,
        key: given.clone().unwrap_or_else(Key::fresh),
        prefix: access.prefix.clone(),
    };
    let standing = path
        .exists()
        .then(|| Store::open(&path)?.standing())
        .transpose()?;
    match &standing {
        // It stands by even while etcd is away.
        Some(standing) if standing.position > 0 && standing.journal == Some(shelf.name()) => {
            return Ok(shelf);
        }
        Some(standing) if standing.position > 0 => {
            let message = format!(
                "{} is not the key of the store beside it",
                home.join(key::FILE).display()
            );
            return Err(Error::new(
                Code::Conflict,
                message,
                "delete it, and give --join what `weir etcd key` prints on another manager",
            ));
        }
        _ => {}
    }
    let mut view = look(&shelf, access, None).await?;
    if view.cluster.is_none() && given.is_some() && standing.is_none() {
        let message = format!("etcd has no cluster under {} to join", access.prefix);
        return Err(Error::new(
            Code::NotFound,
            message,
            "give the same --etcd and --etcd-prefix as the first manager has",
        ));
    } else if view.cluster.is_none() {
        // In this order, so that it can go on from wherever it is cut short.
        let store = Store::open(&path)?;
        // A new journal has a new key, so that no store can take it for the one that it followed.
        if given.is_some() && store.standing()?.journal != Some(shelf.name()) {
            shelf.key = Key::fresh();
            forget_key(home)?;
        }
        shelf.key.save(home)?;
        store.set_journal(Some(&shelf.name()))?;
        shelf.found().await?;
        view = look(&shelf, access, None).await?;
        if view.cluster != Some(shelf.name()) {
            drop(store);
            free(home)?;
        }
    } else if view.cluster == Some(shelf.name())
        && standing.is_some_and(|standing| standing.journal != view.cluster)
    {
        let message = format!(
            "{} has a cluster of its own, which joining would replace",
            home.display()
        );
        return Err(Error::new(
            Code::Conflict,
            message,
            "set WEIR_HOME to a new folder, or move this one away",
        ));
    }
    check_name(&shelf, &view).map(|()| shelf)
}

fn free(home: &Path) -> Result<(), Error> {
    Store::open(&home.join(weir_store::FILE))?.set_journal(None)?;
    forget_key(home)
}

fn forget_key(home: &Path) -> Result<(), Error> {
    std::fs::remove_file(home.join(key::FILE))
        .map_err(|cause| Error::file("remove the key in", home, cause))
}

/// Makes a stopped manager's store the cluster's only one. Without `access` the store may be behind, and so is
/// treated as a backup. Returns how many jobs are held for that reason.
pub async fn leave(home: &Path, access: Option<&Access>) -> Result<u64, Error> {
    let path = home.join(weir_store::FILE);
    let Some(key) = Key::load(home)?.filter(|_| path.exists()) else {
        return Err(Error::new(
            Code::Conflict,
            format!("{} has no store that follows etcd", home.display()),
            "check WEIR_HOME",
        ));
    };
    if let Some(access) = access {
        let (shelf, store) = (
            Shelf {
                etcd: Etcd::new(access)?,
                key,
                prefix: access.prefix.clone(),
            },
            Store::open(&path)?,
        );
        let mut view = look(&shelf, access, Some(store.standing()?.position)).await?;
        check_name(&shelf, &view)?;
        let busy = |who: &str| {
            Error::new(
                Code::Conflict,
                format!("{who} is still running"),
                "stop every manager with `weir down`, and wait 3 s",
            )
        };
        if let Some((_, other)) = view.members.first() {
            return Err(busy(&format!("the manager at {}", other.addresses[0])));
        } else if catch_up(&shelf, &store, &mut view)?.is_none() {
            return Err(Error::new(
                Code::Conflict,
                "this manager is too far behind",
                "do this on the one that led last",
            ));
        } else if !shelf.clear(&view).await? {
            return Err(busy("another manager"));
        }
        drop(store);
        return free(home).map(|()| 0);
    }
    // It says how far job ids had got before failover, and not since.
    let _ = std::fs::remove_file(path.with_extension("mark"));
    weir_store::restore(home, &path).and_then(|held| forget_key(home).map(|()| held))
}
