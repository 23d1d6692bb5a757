//! The options that `run` and `submit` share, and the submission that they make.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::stat::{Mode, umask};
use weir_client::{Client, Home, Key};
use weir_protocol::limits::MAX_LINES_BYTES;
use weir_protocol::text::{self, OsText};
use weir_protocol::units::{self, CPU, GPU, MEM, Micros};
use weir_protocol::{Array, Code, Error, JobId, Output, Resources, Run, Submission};

use crate::{daemon, show};

const SUBMIT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args, Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ResourceOptions {
    /// CPUs, such as 4 or 0.5
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = |text: &str| units::parse_amount(CPU, text))]
    cpus: Option<u64>,
    /// Memory, such as 512M or 4G (4G is 4 GiB)
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true, value_parser = |text: &str| units::parse_amount(MEM, text))]
    mem: Option<u64>,
    /// GPUs
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = |text: &str| units::parse_amount(GPU, text))]
    gpus: Option<u64>,
    /// Any other resource; may be repeated
    #[arg(long, value_name = "NAME=N", value_parser = resource)]
    resource: Vec<(String, u64)>,
    /// A node label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
}

fn pair(text: &str) -> Result<(String, String), Error> {
    let pair = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .map(|(key, value)| (key.into(), value.into()));
    pair.ok_or_else(|| {
        Error::invalid(
            format!("`{text}` is not a name and a value"),
            "join them with `=`",
        )
    })
}

fn resource(text: &str) -> Result<(String, u64), Error> {
    let (name, amount) = pair(text)?;
    let name = units::resource_name(&name)?;
    units::parse_amount(&name, &amount).map(|amount| (name, amount))
}

fn once_each<T: PartialEq>(
    pairs: impl IntoIterator<Item = (String, T)>,
) -> Result<std::collections::BTreeMap<String, T>, Error> {
    let mut map = std::collections::BTreeMap::new();
    for (name, value) in pairs {
        if map.get(&name).is_some_and(|earlier| *earlier != value) {
            return Err(Error::invalid(
                format!("`{name}` is given two different values"),
                "keep one",
            ));
        }
        map.insert(name, value);
    }
    Ok(map)
}

impl ResourceOptions {
    pub fn resources(&self) -> Result<Resources, Error> {
        let named = [(CPU, self.cpus), (MEM, self.mem), (GPU, self.gpus)];
        let named = named
            .into_iter()
            .filter_map(|(name, amount)| Some((name.to_owned(), amount?)));
        once_each(named.chain(self.resource.clone())).map(Resources)
    }

    pub fn labels(&self) -> Result<weir_protocol::Labels, Error> {
        once_each(self.label.clone())
    }
}

pub fn job_id(text: &str) -> Result<JobId, Error> {
    text.trim().parse().map_err(|_| {
        Error::invalid(
            format!("`{text}` is not a job id"),
            "ids are numbers: see `weir jobs`",
        )
    })
}

#[derive(clap::Args)]
pub struct JobOptions {
    /// The group whose share it uses [default: yours]
    #[arg(long, short)]
    group: Option<String>,
    /// [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// Higher goes first, among your own jobs in the group
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    priority: i32,
    /// Start only when these jobs have succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',', value_parser = job_id)]
    after: Vec<JobId>,
    /// Run a task that fails up to N more times
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u32,
    /// Stop each task after this long, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = units::parse_duration)]
    time: Option<Micros>,
    /// Write output to a file (%j is the job, %t the task), or `none` [default: kept for `weir logs`]
    #[arg(long, short, value_name = "PATTERN|none")]
    output: Option<OsString>,
    /// The folder to run in [default: this one]
    #[arg(long, value_name = "DIR")]
    chdir: Option<PathBuf>,
    /// Queue it, but start nothing until `weir release`
    #[arg(long)]
    hold: bool,
    /// Queue it even if no node could hold it today
    #[arg(long)]
    park: bool,
    /// Let Weir stop it for fairness and queue it again. In return it may use more of the idle room
    #[arg(long, overrides_with = "no_preemptible")]
    preemptible: bool,
    /// Even if its group's jobs are
    #[arg(long)]
    no_preemptible: bool,
    /// It opens jobs of its own, as with Python's Executor. It starts only when that leaves room for their tasks
    #[arg(long)]
    job_manager: bool,
    #[command(
        flatten,
        next_help_heading = "What each task needs (1 CPU, unless it asks)"
    )]
    needs: ResourceOptions,
    /// One task for each index, in $WEIR_TASK: 1-100, 0-90:10, 1,5,9, or 1-100%4 for four at once
    #[arg(long, value_name = "INDICES", help_heading = "Many tasks")]
    array: Option<Array>,
    /// One task for each line (`-` is standard input). The line replaces an argument `{}`, or is added as
    /// the last; with no command, it is run by sh
    #[arg(long, value_name = "FILE", help_heading = "Many tasks")]
    each_line: Option<PathBuf>,
    /// N tasks that start together or not at all, with the variables that torchrun reads
    #[arg(long, value_name = "N", help_heading = "Many tasks")]
    gang: Option<u32>,
    /// Run at most N of the tasks at once
    #[arg(long, value_name = "N", help_heading = "Many tasks")]
    at_once: Option<u32>,
    /// The program and its arguments. No shell reads them
    #[arg(value_name = "COMMAND", trailing_var_arg = true, help_heading = None)]
    command: Vec<OsString>,
}

impl JobOptions {
    pub fn submission(self) -> Result<Submission, Error> {
        let here = |cause| {
            Error::new(
                Code::System,
                format!("cannot find the folder to run in: {cause}"),
                "cd to one that exists",
            )
        };
        let folder = self
            .chdir
            .as_ref()
            .map_or_else(std::env::current_dir, std::path::absolute)
            .map_err(here)?;
        let mut environment = text::own_environment();
        if self.chdir.is_some() {
            environment.retain(|entry| entry.variable() != b"PWD");
            environment.push(
                ["PWD".as_ref(), folder.as_os_str()]
                    .join(OsStr::new("="))
                    .into(),
            );
        }
        let mask = umask(Mode::empty());
        umask(mask);
        let lines = self.each_line.map(|path| match path == Path::new("-") {
            true => text::read(
                std::io::stdin(),
                Path::new("standard input"),
                MAX_LINES_BYTES,
            ),
            false => text::read_file(&path, MAX_LINES_BYTES),
        });
        Ok(Submission {
            run: Run {
                command: self.command.into_iter().map(OsText::from).collect(),
                folder: folder.into_os_string().into(),
                umask: Some(mask.bits()),
                time_limit: self.time.map(units::seconds),
                output: match self.output {
                    None => Output::Kept,
                    // On a node these would not be our streams. They mean "show it to me".
                    Some(pattern)
                        if ["/dev/stdout", "/dev/stderr", "-"]
                            .iter()
                            .any(|own| pattern == *own) =>
                    {
                        Output::Kept
                    }
                    Some(pattern) if pattern == "none" => Output::None,
                    Some(pattern) => Output::File(pattern.into()),
                },
                ..Run::default()
            },
            environment,
            name: self.name,
            group: self.group,
            resources: self.needs.resources()?,
            labels: self.needs.labels()?,
            array: self.array,
            lines: lines.transpose()?,
            at_once: self.at_once,
            gang: self.gang,
            preemptible: (self.preemptible || self.no_preemptible).then_some(self.preemptible),
            after: self.after,
            priority: self.priority,
            retries: self.retries,
            hold: self.hold,
            park: self.park,
            job_manager: self.job_manager,
            ..Submission::default()
        })
    }
}

/// Submits a job, starting a private cluster first if there is none.
pub async fn submit(client: &mut Client, submission: &Submission) -> Result<JobId, Error> {
    let key = Key::fresh();
    let mut submitted = client.submit(submission, &key).await;
    // Another command may be starting the same cluster, or one may be on its way down. If it crashed under the
    // submission, the key keeps that from being taken twice.
    let (began, mut is_in_doubt) = (std::time::Instant::now(), false);
    while began.elapsed() < SUBMIT_PATIENCE {
        if !submitted
            .as_ref()
            .is_err_and(|error| matches!(error.code, Code::NoCluster | Code::Unavailable))
        {
            break;
        }
        if submitted
            .as_ref()
            .is_err_and(|error| error.code == Code::Unavailable)
        {
            is_in_doubt |= submitted.as_ref().is_err_and(weir_client::broke_off);
            tokio::time::sleep(Duration::from_millis(100)).await;
            submitted = client.submit(submission, &key).await;
            continue;
        }
        match daemon::start_private(&Home::from_env()?) {
            Ok(daemon::Started::Cluster(cluster, _)) => show::note(&format!(
                "started a private cluster on this machine with {}; `weir down` stops it",
                cluster.capacity
            )),
            Ok(_) => {}
            Err(error) if error.code == Code::Conflict => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            Err(error) => return Err(error),
        }
        submitted = client.submit(submission, &key).await;
    }
    let submitted = submitted.map_err(|error| {
        let is_in_doubt = is_in_doubt && error.code == Code::Unavailable;
        weir_client::in_doubt(error, is_in_doubt)
    })?;
    if submitted.group_is_new && submission.group.is_some() {
        show::note(&format!("created the group `{}`", submitted.group));
    }
    Ok(submitted.id)
}
