//! Where a sacct dump keeps what: from its header row, or else in the order that Open XDMoD asks
//! for.

use std::borrow::Cow;

use weir_protocol::Error;

use super::GroupBy;

/// How to make a dump that has all that is needed.
pub const DUMP_HINT: &str = "use `sacct --allusers --parsable2 --starttime DATE \
    --format JobID,User,Account,Submit,Start,Elapsed,NCPUS,Timelimit,AllocTRES`";

/// The columns that are assumed of a dump with no header.
pub const XDMOD_HEADER: &str = "JobID|JobIDRaw|Cluster|Partition|QOS|Account|Group|GID|User|UID|\
    Submit|Eligible|Start|End|Elapsed|ExitCode|State|NNodes|NCPUS|ReqCPUS|ReqMem|ReqTRES|AllocTRES|\
    Timelimit|NodeList|JobName";

/// sacct does not escape a bar in these columns.
const FREE_TEXT: [&str; 8] = [
    "jobname",
    "comment",
    "admincomment",
    "systemcomment",
    "constraints",
    "submitline",
    "workdir",
    "extra",
];
/// A line that has two of these names is taken for a header.
const HEADER_NAMES: [&str; 9] = [
    "jobid",
    "jobidraw",
    "jobname",
    "user",
    "submit",
    "elapsed",
    "elapsedraw",
    "ncpus",
    "alloccpus",
];

/// A column's place, and its name as sacct spells it.
pub type Column = (usize, &'static str);

pub struct Columns {
    pub separator: char,
    /// sacct quotes nothing, so there a quote is text. A spreadsheet that saves the dump again
    /// does.
    is_quoted: bool,
    /// How many columns there are, counting the empty one after the last bar of `--parsable`.
    pub count: usize,
    pub free_text: Vec<usize>,
    pub id: Column,
    pub submit: Column,
    pub elapsed: Column,
    pub cpus: Column,
    pub start: Option<Column>,
    pub limit: Option<Column>,
    pub user: Option<Column>,
    pub account: Option<Column>,
    pub group: Option<Column>,
    /// These four are read only for a replay on nodes.
    pub allocated: Option<Column>,
    pub requested: Option<Column>,
    pub nodes: Option<Column>,
    pub partition: Option<Column>,
}

/// What separates the names, if the line is a header row. A space means sacct's table for people.
pub fn header_separator(line: &str) -> Option<char> {
    ['|', '\t', ';', ',', ' '].into_iter().find(|&separator| {
        let names: Vec<_> = line
            .split(separator)
            .map(plain_name)
            .filter(|name| !name.is_empty())
            .collect();
        let known = names
            .iter()
            .filter(|name| HEADER_NAMES.contains(&name.as_str()))
            .count();
        // A title may quote the command, with its list of columns.
        known >= 2 && !line.contains("sacct ") && (separator != ' ' || !line.starts_with(';'))
    })
}

fn plain_name(cell: &str) -> String {
    cell.chars()
        .filter(|c| c.is_alphanumeric())
        .collect::<String>()
        .to_lowercase()
}

impl Columns {
    pub fn from_header(
        line: &str,
        separator: char,
        group_by: GroupBy,
        reads_resources: bool,
    ) -> Result<Self, Error> {
        if separator == ' ' {
            return Err(Error::invalid(
                "this is sacct's padded table, which cuts values short",
                DUMP_HINT,
            ));
        }
        let names: Vec<_> = line.split(separator).map(plain_name).collect();
        let place = |wanted: &str| {
            names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(wanted))
        };
        let find =
            |choices: &[&'static str]| choices.iter().find_map(|&name| Some((place(name)?, name)));
        let need = |choices: &[&'static str]| {
            let message = format!("the header has no {} column", choices.join(" or "));
            find(choices).ok_or_else(|| Error::invalid(message, DUMP_HINT))
        };
        match group_by {
            GroupBy::User => need(&["User", "UID"])?,
            GroupBy::Group => need(&["Account", "Group"])?,
        };
        if reads_resources {
            need(&["AllocTRES", "ReqTRES"])?;
        }
        let for_nodes = |choices| find(choices).filter(|_| reads_resources);
        Ok(Self {
            separator,
            is_quoted: separator != '|' || line.contains('"'),
            count: names.len(),
            free_text: FREE_TEXT.into_iter().filter_map(place).collect(),
            id: need(&["JobID", "JobIDRaw"])?,
            submit: need(&["Submit"])?,
            elapsed: need(&["ElapsedRaw", "Elapsed"])?,
            cpus: need(&["NCPUS", "AllocCPUS"])?,
            start: find(&["Start"]),
            limit: find(&["TimelimitRaw", "Timelimit"]),
            user: find(&["User", "UID"]),
            account: find(&["Account"]),
            group: find(&["Group"]),
            allocated: for_nodes(&["AllocTRES"]),
            requested: for_nodes(&["ReqTRES"]),
            nodes: for_nodes(&["NNodes", "AllocNodes"]),
            partition: for_nodes(&["Partition"]),
        })
    }

    pub fn split<'a>(&self, line: &'a str) -> Vec<Cow<'a, str>> {
        if !(self.is_quoted && line.contains('"')) {
            return line.split(self.separator).map(Cow::from).collect();
        }
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(self.separator as u8)
            .has_headers(false)
            .from_reader(line.as_bytes());
        let record = reader.records().flatten().next().unwrap_or_default();
        record.iter().map(|cell| cell.to_owned().into()).collect()
    }
}
