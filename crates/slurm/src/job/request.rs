//! Turns options into a submission, and submits it.

use std::ffi::OsStr;
use std::path::PathBuf;

use nix::sys::stat::{Mode, umask};
use weir_client::{Client, Key};
use weir_protocol::limits::MAX_GANG;
use weir_protocol::text::OsText;
use weir_protocol::units::{CPU, GPU, MEM};
use weir_protocol::{Code, Error, Gate, JobId, Node, Output, Resources, Run, Submission, Wrapped};

use super::plan::{Files, PARTITION_TAG, Plan, Warning};
use super::sites::{DEFAULT_PARTITION, Test};
use super::size::{Size, bad_gres, fits};
use super::{dependency, export, options, variables};
use crate::fault::Fault;
use crate::getopt::Given;
use crate::node::{self, batch};
use crate::report::records;
use crate::values::{self, hosts, time};

pub struct Request {
    pub job: Submission,
    pub plan: Plan,
}

const NOT_AVAILABLE: &str = "Requested node configuration is not available";

fn refusal(plan: &Plan, cause: &str) -> String {
    format!(
        "{}: {cause}",
        if plan.is_batch {
            "Batch job submission failed"
        } else {
            "Unable to allocate resources"
        }
    )
}

pub fn files(given: &Given) -> Result<Files, Fault> {
    let append = match given
        .get("open-mode")
        .and_then(|mode| mode.chars().next())
        .map(|first| first.to_ascii_lowercase())
    {
        None | Some('t') => false,
        Some('a') => true,
        Some(_) => return Err(Fault::invalid("open-mode")),
    };
    let pattern = |name| {
        given
            .bytes(name)
            .filter(|pattern| !pattern.is_empty())
            .map(|pattern| {
                if pattern.eq_ignore_ascii_case("none") {
                    "/dev/null".into()
                } else {
                    pattern.to_owned().into()
                }
            })
    };
    Ok(Files {
        input: pattern("input"),
        output: pattern("output"),
        error: pattern("error"),
        append,
    })
}

/// `[B:]SIGNAL[@SECONDS]`.
pub fn warning(text: &str) -> Option<Warning> {
    let (flags, text) = text.split_once(':').unwrap_or(("", text));
    let (signal, seconds) = text.split_once('@').unwrap_or((text, "60"));
    flags
        .chars()
        .all(|flag| "BRbr".contains(flag))
        .then_some(())?;
    Some(Warning {
        signal: values::signal(signal)?,
        seconds: seconds.parse::<u16>().ok()?.into(),
        is_for_script: flags.contains(['B', 'b']),
    })
}

pub fn time_limit(given: &Given) -> Result<Option<f64>, Fault> {
    let limit = given
        .get("time")
        .map(|text| time::limit(text).ok_or_else(|| Fault::invalid("time")))
        .transpose()?;
    Ok(limit
        .filter(|&seconds| seconds > 0)
        .map(|seconds| seconds as f64))
}

/// The folder that `--chdir` names, or else this one.
pub fn folder(chdir: Option<&OsStr>) -> Result<OsText, Fault> {
    let folder = std::path::absolute(
        chdir
            .filter(|folder| !folder.is_empty())
            .unwrap_or(".".as_ref()),
    );
    let folder = folder.map_err(|cause| Fault::error(format!("getcwd failed: {cause}")))?;
    Ok(folder
        .components()
        .collect::<PathBuf>()
        .into_os_string()
        .into())
}

pub fn own_umask() -> Option<u32> {
    let mask = umask(Mode::empty());
    umask(mask);
    let chosen =
        node::variable::<String>("SLURM_UMASK").and_then(|text| u32::from_str_radix(&text, 8).ok());
    Some(chosen.unwrap_or(mask.bits()) & 0o777)
}

/// What a job takes of each node so as to have it to itself: everything but the memory. Every node of a job has the
/// same, so it is that of the smallest sort of node of which there are enough.
fn whole_node(need: &Resources, count: u32, usable: &[&Node]) -> Resources {
    let mut sorts = Vec::<(Resources, u32)>::new();
    // A node that has a reason is down or withholds GPUs, and a job should not be tied to those few.
    let fitting: Vec<_> = usable.iter().filter(|node| fits(need, node)).collect();
    let has_sound_ones =
        fitting.iter().filter(|node| node.reason.is_none()).count() >= count as usize;
    for node in fitting
        .into_iter()
        .filter(|node| node.reason.is_none() || !has_sound_ones)
    {
        let whole = all_but_memory(node);
        match sorts.iter_mut().find(|(sort, _)| *sort == whole) {
            Some((_, nodes)) => *nodes += 1,
            None => sorts.push((whole, 1)),
        }
    }
    let smallest = sorts
        .into_iter()
        .min_by_key(|(sort, nodes)| (*nodes < count, sort.get(GPU), sort.get(CPU)));
    smallest.map(|(sort, _)| sort).unwrap_or_default()
}

fn all_but_memory(node: &Node) -> Resources {
    let mut resources = node.resources.clone();
    resources
        .0
        .retain(|name, amount| name != MEM && *amount > 0);
    resources
}

impl Request {
    /// `name` is the job's unless an option names it. `command` is what `weir job` is to show.
    pub async fn new(
        client: &mut Client,
        given: &Given,
        name: &str,
        command: Vec<OsText>,
        is_batch: bool,
    ) -> Result<Self, Fault> {
        let shown = |name| {
            given
                .get(name)
                .filter(|text| !text.is_empty())
                .map(String::from)
        };
        let plan = Plan {
            is_batch,
            warning: given
                .get("signal")
                .map(|text| warning(text).ok_or_else(|| Fault::invalid("signal")))
                .transpose()?,
            no_requeue: !is_batch
                || matches!(
                    given.last_of(&["requeue", "no-requeue"]),
                    Some(("no-requeue", _))
                ),
            folder: folder(given.bytes("chdir"))?,
            login_environment: is_batch && (given.has("get-user-env") || !export::is_all(given)),
            submit_folder: folder(None)?,
            submit_host: nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            files: if is_batch {
                files(given)?
            } else {
                Files::default()
            },
            comment: shown("comment"),
            dependency: shown("dependency"),
            constraint: shown("constraint"),
            ..Plan::default()
        };
        let array = given
            .get("array")
            .map(|text| text.trim_matches(['[', ']']).trim_end_matches("%0").parse());
        let nice = given.get("nice").map(|text| {
            if text.is_empty() {
                Ok(100)
            } else {
                text.parse::<i32>()
            }
        });
        let job = Submission {
            run: Run {
                command: vec![node::PROGRAM.into(), batch::WORD.into()],
                // The wrapper goes to the real one, and has its own words for a failure.
                folder: "/".into(),
                umask: own_umask(),
                time_limit: time_limit(given)?,
                ..Run::default()
            },
            environment: if is_batch {
                variables::for_script(given)?
            } else {
                export::for_holder()
            },
            name: Some(shown("job-name").unwrap_or(name.into())),
            number_tasks: array.is_some(),
            array: array
                .transpose()
                .map_err(|_| Fault::error(refusal(&plan, "Invalid job array specification")))?,
            priority: nice
                .transpose()
                .map_err(|_| Fault::invalid("nice"))?
                .map_or(0, i32::saturating_neg),
            no_requeue: plan.no_requeue,
            hold: given.has("hold"),
            attached: !is_batch,
            wraps: Some(Wrapped {
                command,
                folder: plan.folder.clone(),
                output: Self::shown_output(&plan, given),
            }),
            ..Submission::default()
        };
        if let Some((_, name)) = given
            .last_of(&["clusters", "cluster"])
            .filter(|(_, names)| {
                !names
                    .split(',')
                    .any(|name| [crate::CLUSTER, "all"].contains(&name))
            })
        {
            return Err(Fault::error(format!(
                "No cluster '{name}' known by database."
            )));
        }
        let mut request = Self { job, plan };
        request.place(client, given).await?;
        request.choose_account(client, given.get("account")).await?;
        request.job.gate = Some(request.gate(client, given).await?);
        Ok(request)
    }

    fn shown_output(plan: &Plan, given: &Given) -> Output {
        if !plan.is_batch {
            return Output::None;
        }
        let pattern = plan.output_pattern(given.has("array"));
        Output::File(
            PathBuf::from(plan.folder.as_os_str())
                .join(pattern.as_os_str())
                .into_os_string()
                .into(),
        )
    }

    fn refuse(&self, cause: &str) -> Fault {
        Fault::error(refusal(&self.plan, cause))
    }

    async fn choose_account(
        &mut self,
        client: &mut Client,
        account: Option<&str>,
    ) -> Result<(), Fault> {
        let Some(account) = account.filter(|account| !account.is_empty()) else {
            return Ok(());
        };
        let groups = client.groups().await?;
        let usable = groups
            .iter()
            .filter(|group| group.may_submit == Some(true))
            .map(|group| group.name.as_str());
        let found = usable
            .filter(|group| records::is_account(group, account))
            .min_by_key(|group| group.len());
        self.job.group = match found {
            Some(group) => Some(group.into()),
            // A user's own group is there only once they have used it.
            None if account == client.cluster().await?.user => Some(account.into()),
            None => {
                return Err(
                    self.refuse("Invalid account or account/partition combination specified")
                );
            }
        };
        Ok(())
    }

    async fn gate(&self, client: &mut Client, given: &Given) -> Result<Gate, Fault> {
        let text = given.get("dependency").unwrap_or_default();
        if text.contains('+') {
            return Err(Fault::unsupported("A delay in --dependency"));
        }
        let mut gate =
            dependency::parse(text).ok_or_else(|| self.refuse("Job dependency problem"))?;
        for condition in &mut gate.conditions {
            let found = records::find(client, condition.job, false).await?;
            let (job, task) = found.ok_or_else(|| self.refuse("Job dependency problem"))?;
            (condition.job, condition.task) = (job.id, task.or(condition.task));
        }
        let begin = given
            .get("begin")
            .map(|text| time::instant(text, true).ok_or_else(|| Fault::invalid("begin")));
        Ok(Gate {
            not_before: begin.transpose()?,
            give_up: given.get("kill-on-invalid-dep") == Some("yes"),
            ..gate
        })
    }

    /// Chooses how many nodes, which, and what on each. The nodes are asked for only if that depends on them.
    async fn place(&mut self, client: &mut Client, given: &Given) -> Result<(), Fault> {
        let (size, partitions) = (
            Size::read(given)?,
            given.get("partition").filter(|list| !list.is_empty()),
        );
        let (required, excluded) = (
            options::hosts(given, "nodelist")?,
            options::hosts(given, "exclude")?,
        );
        let is_named = !required.is_empty() || !excluded.is_empty();
        let mut tests: Vec<_> = size.kinds().map(Test::Feature).collect();
        // An array runs on one node, however it is spread.
        let spreads = given.has("spread-job") && self.job.array.is_none();
        let counts_nodes = is_named || spreads || given.has("exclusive");
        let needs_kinds = size.depends_on_nodes()
            || counts_nodes
            || partitions.is_some()
            || self.plan.constraint.is_some()
            || !tests.is_empty();
        let kinds = if needs_kinds {
            client.kinds_of_node().await?
        } else {
            Vec::new()
        };
        let exists = |test: &Test| kinds.iter().any(|kind| test.holds(kind));
        tests
            .iter()
            .all(exists)
            .then_some(())
            .ok_or_else(|| self.refuse(NOT_AVAILABLE))?;
        if let Some(text) = given.get("constraint").filter(|text| !text.is_empty()) {
            if text.contains(['[', '*']) {
                return Err(Fault::unsupported("A count or brackets in --constraint"));
            }
            tests.push(
                Test::constraint(text)
                    .filter(exists)
                    .ok_or_else(|| self.refuse("Invalid feature specification"))?,
            );
        }
        let choose = |name| match Test::Partition(name) {
            test if exists(&test) => Ok(test),
            _ if name == DEFAULT_PARTITION => Ok(Test::All(Vec::new())),
            _ => Err(Fault::error(format!("invalid partition specified: {name}"))
                .and_error(refusal(&self.plan, "Invalid partition name specified"))),
        };
        tests.extend(
            partitions
                .map(|list| {
                    list.split(',')
                        .map(choose)
                        .collect::<Result<_, _>>()
                        .map(Test::Any)
                })
                .transpose()?,
        );
        self.job.tags.extend(
            partitions
                .filter(|&name| name != DEFAULT_PARTITION)
                .map(|name| (PARTITION_TAG.into(), name.into())),
        );

        let test = Test::All(tests);
        let mut all = if counts_nodes {
            client.nodes().await?
        } else {
            Vec::new()
        };
        if required
            .iter()
            .chain(&excluded)
            .any(|name| all.iter().all(|node| node.name != *name))
        {
            return Err(self.refuse("Invalid node name specified"));
        }
        let is_allowed = |node: &&Node| {
            test.holds(node)
                && !excluded.contains(&node.name)
                && (required.is_empty() || required.contains(&node.name))
        };
        let usable: Vec<_> = if counts_nodes { &all } else { &kinds }
            .iter()
            .filter(is_allowed)
            .collect();
        let count = match spreads {
            true => size.widest_node_count(required.len() as u32, usable.len() as u32),
            false => size.node_count(required.len() as u32, &usable),
        };
        if (1..count as usize).contains(&required.len()) {
            return Err(Fault::unsupported(
                "A --nodelist with fewer nodes than the job has",
            ));
        } else if count > MAX_GANG {
            return Err(self.refuse("Node count specification invalid"));
        } else if count > 1 && given.get("no-kill").is_some_and(|value| value != "off") {
            return Err(Fault::unsupported("--no-kill with more than one node"));
        }
        let need = size.on_each(count, &Resources::default());
        let whole = given
            .has("exclusive")
            .then(|| whole_node(&need, count, &usable));
        let is_whole = |node: &Node| {
            whole
                .as_ref()
                .is_none_or(|whole| all_but_memory(node) == *whole)
        };
        let is_mixed = usable
            .iter()
            .any(|node| fits(&need, node) && !is_whole(node));
        let mut taken = whole.clone().unwrap_or_default();
        if matches!(given.get("exclusive"), Some("user" | "mcs")) {
            // Such a job only keeps others off the node, for which the CPUs are enough.
            taken.0.retain(|name, _| name == CPU);
        }
        self.job.resources = size.on_each(count, &taken);
        size.fill_in(&mut self.plan, count, &mut self.job.resources, &usable);
        (self.job.gang, self.job.led) = ((count > 1).then_some(count), count > 1);
        (self.plan.required, self.plan.excluded) =
            (hosts::compress(&required), hosts::compress(&excluded));
        if count > 1 && self.job.array.is_some() {
            return Err(Fault::unsupported("--array with more than one node"));
        } else if let Some((tasks, nodes)) = size.surplus_nodes() {
            let name = if self.plan.is_batch { "sbatch" } else { "srun" };
            Fault::plain(format!(
                "{{}}: Warning: can't run {tasks} processes on {nodes} nodes, setting nnodes to {tasks}"
            ))
            .report(name);
        }

        match test.as_labels(&kinds).filter(|_| !is_named && !is_mixed) {
            Some(labels) => self.job.labels = labels,
            None => {
                all = if counts_nodes {
                    all
                } else {
                    client.nodes().await?
                };
                // If no node is large enough, the manager says what is lacking.
                let chosen = all
                    .iter()
                    .filter(is_allowed)
                    .filter(|node| !is_mixed || is_whole(node));
                self.job.nodes = chosen.map(|node| node.name.clone()).collect();
                (!self.job.nodes.is_empty())
                    .then_some(())
                    .ok_or_else(|| self.refuse(NOT_AVAILABLE))?;
            }
        }
        Ok(())
    }

    /// With a script, that runs on the first node. With none, the job holds its nodes until it is given a code to end with.
    pub async fn submit(
        mut self,
        client: &mut Client,
        script: Option<&[u8]>,
    ) -> Result<JobId, Fault> {
        self.job.memo = serde_json::to_string(&self.plan).expect("it is plain text");
        batch::prepare(&mut self.job, &self.plan, script);
        let mut submitted = submit(client, &self.job).await;
        if let Err(
            error @ Error {
                code: Code::CannotFit,
                ..
            },
        ) = &submitted
        {
            let kinds = client.kinds_of_node().await?;
            let most = |name: &str| {
                kinds
                    .iter()
                    .map(|kind| kind.resources.get(name))
                    .max()
                    .unwrap_or(0)
            };
            match self
                .job
                .resources
                .0
                .iter()
                .find(|&(name, &amount)| name != CPU && amount > most(name) && !kinds.is_empty())
            {
                Some((name, _)) if name == MEM => {
                    return Err(Fault::error("Memory specification can not be satisfied")
                        .and_error(refusal(&self.plan, NOT_AVAILABLE)));
                }
                Some((name, _)) if most(name) == 0 => return Err(bad_gres()),
                // Slurm queues a script that wants more CPUs or nodes than there are.
                None if self.plan.is_batch => self.job.park = true,
                _ => {
                    return Err(Fault::error(error.to_string())
                        .and_error(refusal(&self.plan, NOT_AVAILABLE)));
                }
            }
            submitted = submit(client, &self.job).await;
        }
        submitted
            .map(|submitted| submitted.id)
            .map_err(|error| self.refuse(&error.to_string()))
    }
}

/// If the cluster breaks off under it, it is repeated with its key, and so taken once.
pub async fn submit(
    client: &mut Client,
    job: &Submission,
) -> Result<weir_protocol::Submitted, Error> {
    let key = Key::fresh();
    match client.submit(job, &key).await {
        Err(error) if matches!(error.code, Code::Unavailable | Code::Busy) => {
            weir_console::patiently(async || client.submit(job, &key).await).await
        }
        submitted => submitted,
    }
}
