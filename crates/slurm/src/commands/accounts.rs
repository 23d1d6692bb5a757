//! sshare and sacctmgr. An account is a group, and they show the caller as the user of those that the caller may use.

use std::ffi::OsString;

use weir_client::Client;
use weir_protocol::units::CPU;
use weir_protocol::{Cluster, Error, Group};

use crate::fault::Fault;
use crate::getopt::Syntax;
use crate::report::columns::{Column, Columns, column};
use crate::report::records::{account, is_account};
use crate::report::{Text, text};

const SSHARE: Syntax = Syntax {
    command: "sshare",
    used: &["A/accounts= o/format= n/noheader p/parsable P/parsable2 u/users= U/Users"],
    ignored: &["a/all M/clusters= l/long v/verbose"],
    refused: &["m/partition"],
    stops_at_operand: false,
};
const SACCTMGR: Syntax = Syntax {
    command: "sacctmgr",
    used: &["s/associations n/noheader p/parsable P/parsable2"],
    ignored: &["i/immediate Q/quiet r/readonly v/verbose"],
    refused: &[],
    stops_at_operand: false,
};

#[derive(Clone)]
struct Association {
    group: String,
    weight: f64,
    /// Its CPUs as parts of the cluster.
    quota: f64,
    held: f64,
    user: Option<String>,
    is_admin: bool,
    is_indented: bool,
}

impl Association {
    fn account(&self) -> Text<'_> {
        let depth = if self.is_indented {
            self.group.split('/').count() + usize::from(self.user.is_some())
        } else {
            0
        };
        format!("{:depth$}{}", "", account(&self.group)).into()
    }

    fn shares(&self) -> Text<'_> {
        text(if self.user.is_some() {
            1.0
        } else {
            self.weight
        })
    }

    fn user(&self) -> Text<'_> {
        self.user.as_deref().unwrap_or_default().into()
    }
}

static SHARE_COLUMNS: &[Column<Association>] = &[
    column("Account", -20, Association::account),
    column("User", 10, Association::user),
    column("RawShares", 10, Association::shares),
    column("NormShares", 11, |row| format!("{:.6}", row.quota).into()),
    column("RawUsage", 11, |_| "".into()),
    column("EffectvUsage", 13, |row| format!("{:.6}", row.held).into()),
    column("FairShare", 10, |row| {
        format!(
            "{:.6}",
            if row.held == 0.0 {
                1.0
            } else {
                (-row.held / row.quota).exp2()
            }
        )
        .into()
    }),
    column("Cluster", 10, |_| crate::CLUSTER.into()),
];

static COLUMNS: &[Column<Association>] = &[
    column("Account", 10, Association::account),
    column("Admin", 9, |row| {
        if row.is_admin {
            "Administrator"
        } else {
            "None"
        }
        .into()
    }),
    column("Cluster", 10, |_| crate::CLUSTER.into()),
    column("Descr", 20, |row| row.group.as_str().into()),
    column("Name", 10, |_| "normal".into()),
    column("Org", 20, |row| {
        row.group.split('/').next().unwrap_or_default().into()
    }),
    column("Par Name", 10, |row| {
        row.group.rsplit('/').nth(1).unwrap_or("root").into()
    }),
    column("Partition", 10, |_| "".into()),
    column("QOS", 20, |_| "normal".into()),
    column("Share", 9, Association::shares),
    column("Fairshare", 9, Association::shares),
    column("User", 10, Association::user),
];

async fn associations(client: &mut Client) -> Result<Vec<Association>, Error> {
    let (
        groups,
        Cluster {
            user,
            is_admin,
            capacity,
            ..
        },
    ) = (client.groups().await?, client.cluster().await?);
    let whole = capacity.get(CPU).max(1) as f64;
    let mut rows = Vec::new();
    for Group {
        name,
        weight,
        quota,
        held,
        may_submit,
        ..
    } in groups
    {
        let (quota, held) = (quota.get(CPU) as f64 / whole, held.get(CPU) as f64 / whole);
        let row = Association {
            group: name,
            weight,
            quota,
            held,
            user: None,
            is_admin,
            is_indented: false,
        };
        let own = (may_submit == Some(true)).then(|| Association {
            user: Some(user.clone()),
            ..row.clone()
        });
        rows.extend([row].into_iter().chain(own));
    }
    // A user's own group is there only once they have used it.
    if rows.iter().all(|row| row.user.is_none()) {
        rows.push(Association {
            group: user.clone(),
            weight: 1.0,
            quota: 0.0,
            held: 0.0,
            user: Some(user),
            is_admin,
            is_indented: false,
        });
    }
    Ok(rows)
}

fn keep(rows: &mut Vec<Association>, accounts: &[&str], users: &[&str]) {
    rows.retain(|row| {
        accounts.is_empty() || accounts.iter().any(|name| is_account(&row.group, name))
    });
    rows.retain(|row| {
        users.is_empty()
            || row
                .user
                .as_deref()
                .is_some_and(|user| users.contains(&user))
    });
}

pub async fn sshare(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SSHARE.parse(arguments)?;
    let names = if given.has("format") {
        given.list("format")
    } else {
        SHARE_COLUMNS[..7]
            .iter()
            .map(|column| column.name)
            .collect()
    };
    let (columns, mut rows) = (
        Columns::choose(&names, SHARE_COLUMNS)?,
        associations(&mut client).await?,
    );
    keep(&mut rows, &given.list("accounts"), &given.list("users"));
    rows.retain(|row| !given.has("Users") || row.user.is_some());
    rows.iter_mut()
        .for_each(|row| row.is_indented = !given.has("Users"));
    Ok(columns.print(&rows, &given).map(|()| 0)?)
}

pub async fn sacctmgr(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SACCTMGR.parse(arguments)?;
    let words = given.words();
    let is =
        |word: &str, keyword: &str| keyword.starts_with(&word.to_lowercase()) && !word.is_empty();
    let [verb, entity, rest @ ..] = &words[..] else {
        return Err(Fault::error(
            "Say what to show, as in `sacctmgr show account`",
        ));
    };
    if !is(verb, "list") && !is(verb, "show") {
        return Err(Fault::error(format!(
            "sacctmgr {verb}: Weir's sacctmgr only reads; edit the groups in its configuration, and run `weir reload`"
        )));
    }
    let values = |keys: &[&str]| -> Vec<&str> {
        let pairs = rest.iter().filter_map(|word| {
            word.split_once('=')
                .or((!word.starts_with("with") && word != "where").then_some(("names", word)))
        });
        pairs
            .filter(|(key, _)| keys.iter().any(|known| is(key, known)))
            .flat_map(|(_, list)| list.split(','))
            .collect()
    };
    let with_associations = given.has("associations")
        || rest
            .iter()
            .any(|word| word.eq_ignore_ascii_case("withassoc"));
    let mut rows = associations(&mut client).await?;
    let usual = if is(entity, "accounts") {
        keep(&mut rows, &values(&["names", "accounts"]), &[]);
        rows.retain(|row| with_associations || row.user.is_none());
        "Account,Descr,Org"
    } else if is(entity, "associations") {
        keep(&mut rows, &values(&["accounts"]), &values(&["users"]));
        "Cluster,Account,User,Partition,Share,QOS"
    } else if is(entity, "users") {
        keep(
            &mut rows,
            &values(&["accounts"]),
            &values(&["names", "users"]),
        );
        rows.retain(|row| row.user.is_some());
        rows.truncate(if with_associations { usize::MAX } else { 1 });
        if with_associations {
            "User,Admin,Cluster,Account,Share"
        } else {
            "User,Admin"
        }
    } else if is(entity, "clusters") || is(entity, "qos") {
        rows.truncate(1);
        if is(entity, "qos") { "Name" } else { "Cluster" }
    } else {
        return Err(Fault::unsupported(&format!("sacctmgr show {entity}")));
    };
    let names = Some(values(&["format"]))
        .filter(|names| !names.is_empty())
        .unwrap_or(usual.split(',').collect());
    Ok(Columns::choose(&names, COLUMNS)?
        .print(&rows, &given)
        .map(|()| 0)?)
}
