//! Reads what is to be simulated: a workload log, as SWF or as `sacct` prints it, or else a
//! scenario.

mod jobs;
mod kind;
mod sacct;
mod sacct_columns;
mod sacct_values;
mod swf;
mod text;
mod tres;

use std::path::Path;

use weir_config::{Config, Scenario, ScenarioNode};
use weir_protocol::Error;

use self::jobs::Jobs;
use self::kind::Kind;
use self::text::Text;
use crate::workload::Workload;

const GPUS_LEFT_OUT: &str =
    "the jobs' GPUs are left out; describe your [[nodes]] in --config to replay them";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupBy {
    #[default]
    User,
    /// SWF's group, or sacct's Account, or failing that its Group.
    Group,
}

/// What a log leaves open.
#[derive(Debug, Default)]
pub struct Options {
    /// The size of the pool, in thousandths of a CPU.
    pub cpus: Option<u64>,
    pub group_by: GroupBy,
    pub config: Config,
    /// The nodes to replay on. With none, the log runs on one pool of CPUs.
    pub nodes: Vec<ScenarioNode>,
}

pub enum Contents {
    Scenario(Box<Scenario>),
    Trace(Trace),
}

/// A log whose kind is known and whose rows are still to be read.
pub struct Trace {
    text: Text,
    is_swf: bool,
    /// How many lines come above the header or the first row.
    title_lines: usize,
}

/// Finds out what a file has in it. The file is read only once, so it may be a pipe.
pub fn open(path: &Path) -> Result<Contents, Error> {
    let text = Text::open(path)?;
    let (kind, title_lines) = kind::of(path, &text.head())?;
    if kind == Kind::Scenario {
        let scenario = Scenario::parse(&text.name(), &text.into_scenario()?)?;
        return Ok(Contents::Scenario(scenario.into()));
    }
    Ok(Contents::Trace(Trace {
        text,
        is_swf: kind == Kind::Swf,
        title_lines,
    }))
}

impl Trace {
    /// Reads the rows into a workload. This also returns what had to be assumed, for the user to be
    /// told.
    pub fn read(self, options: Options) -> Result<(Workload, Vec<String>), Error> {
        let name = self.text.name();
        if !options.nodes.is_empty() && self.is_swf {
            let message =
                format!("{name} is an SWF log, which does not say how its jobs lay on nodes");
            return Err(Error::invalid(
                message,
                "remove [[nodes]] from the configuration, and use --cpus",
            ));
        }
        let mut sacct = sacct::Reader::new(options.group_by, !options.nodes.is_empty());
        let mut may_miss_gpus = options.nodes.is_empty();
        let mut jobs = Jobs::new(options);
        let mut notes = Vec::new();
        self.text.for_each_line(|number, line| {
            if kind::is_blank(line) || (kind::is_comment(line) && !sacct.could_be_row(line)) {
                return Ok(());
            }
            if number <= self.title_lines {
                notes.push(format!("line {number} is taken for a title, and ignored"));
                return Ok(());
            }
            if self.is_swf {
                return swf::read_line(line, &mut jobs);
            }
            if may_miss_gpus && line.contains("gres/gpu") {
                may_miss_gpus = false;
                notes.push(GPUS_LEFT_OUT.into());
            }
            sacct.read_line(line, &mut jobs)
        })?;
        let workload = jobs.into_workload(&mut notes).map_err(|error| Error {
            message: format!("{name}: {}", error.message),
            ..error
        })?;
        Ok((workload, notes))
    }
}

/// The error for a cell that does not contain what it should.
fn bad_value(column: &str, value: &str, expected: &str, hint: &str) -> Error {
    let value = weir_protocol::text::shorten(value, 40);
    Error::invalid(
        format!("{column} is `{value}`, which is not {expected}"),
        hint,
    )
}
