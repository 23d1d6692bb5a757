//! The command of a step on one node. It starts that node's tasks, and says how they ended.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use weir_api::agent::STEP_VARIABLE;

use super::{Watch, variable};
use crate::fault::Fault;
use crate::job::allocation::{Allocation, Variables, set};
use crate::job::plan::Files;
use crate::values::patterns::{self, Values};
use crate::values::{hosts, show_counts, show_ranges};

pub const WORD: &str = "slurm-step";
const LONGEST_LINE: u64 = 1 << 20;
const LARGEST_PIPE: u64 = u32::MAX as u64;

#[derive(Clone, Serialize, Deserialize)]
pub struct Orders {
    pub allocation: Allocation,
    /// The step's nodes, unless it has one that the manager chooses, and the tasks on each.
    pub nodes: Vec<String>,
    pub tasks: Vec<u32>,
    /// Which of them this is.
    pub node_number: u32,
    pub cpus_per_task: Option<u32>,
    pub gpus_per_task: Option<u32>,
    pub folder: String,
    pub files: Files,
    /// The only task that gets srun's input.
    pub only_reader: Option<u32>,
    pub labels: bool,
    pub stops_at_failure: bool,
}

impl Orders {
    fn variables(&self, node: &str, step: u32, local: u32) -> Variables {
        let total: u32 = self.tasks.iter().sum();
        let mut variables = vec![
            ("SLURM_STEP_ID", set(step)),
            ("SLURM_STEPID", set(step)),
            (
                "SLURM_STEP_NODELIST",
                set(if self.nodes.is_empty() { node.into() } else { hosts::compress(&self.nodes) }),
            ),
            ("SLURM_STEP_NUM_NODES", set(self.tasks.len())),
            ("SLURM_NNODES", set(self.tasks.len())),
            ("SLURM_STEP_NUM_TASKS", set(total)),
            ("SLURM_NTASKS", set(total)),
            ("SLURM_NPROCS", set(total)),
            ("SLURM_STEP_TASKS_PER_NODE", set(show_counts(&self.tasks))),
            ("SLURM_TASKS_PER_NODE", set(show_counts(&self.tasks))),
            ("SLURM_CPUS_PER_TASK", self.cpus_per_task.and_then(set)),
        ];
        // On AMD, the others are places in the list that the first leaves.
        let name = ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
            .into_iter()
            .find(|name| std::env::var_os(name).is_some());
        if let Some((each @ 1.., name)) = self.gpus_per_task.zip(name) {
            let all = variable::<String>(name).unwrap_or_default();
            variables.push((
                name,
                set(all
                    .split(',')
                    .skip((local * each) as usize)
                    .take(each as usize)
                    .collect::<Vec<_>>()
                    .join(",")),
            ));
            let places = (0..each).map(|place| place.to_string()).collect::<Vec<_>>().join(",");
            variables.extend(
                ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
                    .into_iter()
                    .filter(|_| name.starts_with("ROCR"))
                    .map(|name| (name, set(&places))),
            );
        }
        variables
    }
}

pub fn run(arguments: &[OsString]) -> Result<u8, Fault> {
    let (orders, node): (Orders, String) = (super::orders()?, variable("WEIR_NODE").unwrap_or_default());
    let (step, number) = (variable(STEP_VARIABLE).unwrap_or(0), orders.node_number);
    let first: u32 = orders.tasks[..number as usize].iter().sum();
    let (ranks, total) = (first..first + orders.tasks[number as usize], orders.tasks.iter().sum::<u32>());
    let complain = |message: &str| _ = Fault::error(message).report(&format!("slurmstepd-{node}"));
    super::enter(&orders.folder).iter().for_each(|message| complain(message));

    let mut watch = Watch::new()?;
    let (mut children, mut readers, mut copiers, mut statuses) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for rank in ranks.clone() {
        let values = Values {
            step: Some(step),
            rank,
            node_number: number,
            node: &node,
            ..orders.allocation.pattern_values()
        };
        // srun has emptied a file that several nodes share.
        let is_emptied = |pattern: &str| {
            patterns::has_any(pattern, "t")
                || (rank == first && (orders.tasks.len() == 1 || patterns::has_any(pattern, "nN")))
        };
        let [input, output, error] = super::open_files(&orders.files, &orders.folder, values, is_emptied)?;
        let mut command = Command::new(arguments.first().cloned().unwrap_or_default());
        command.args(arguments.iter().skip(1)).stdin(match input {
            Some(file) => file.into(),
            None if orders.only_reader.is_some_and(|reader| reader != rank) => Stdio::null(),
            None if orders.only_reader.is_some() || ranks.len() == 1 => Stdio::inherit(),
            None => Stdio::piped(),
        });
        let label = orders.labels.then(|| format!("{rank:0$}: ", (total - 1).to_string().len()));
        let mut stream = |file: Option<File>, own: BorrowedFd| -> io::Result<Stdio> {
            let to = file.map_or_else(|| own.try_clone_to_owned().map(File::from), Ok)?;
            let Some(label) = label.clone() else { return Ok(to.into()) };
            let (reader, writer) = io::pipe()?;
            copiers.push(copy_labelled(reader, to, label));
            Ok(writer.into())
        };
        command.stdout(stream(output, io::stdout().as_fd())?).stderr(stream(error, io::stderr().as_fd())?);
        let variables = [
            orders.allocation.variables(),
            super::place(&node, number, ranks.clone(), rank),
            orders.variables(&node, step, rank - first),
        ];
        super::apply(&mut command, variables.concat());
        match command.spawn() {
            Ok(mut child) => {
                readers.extend(child.stdin.take());
                children.push(child);
            }
            Err(cause) => {
                complain(&format!(
                    "execve(): {}: {}",
                    command.get_program().display(),
                    super::describe(&cause)
                ));
                statuses.push(ExitStatus::from_raw(cause.raw_os_error().unwrap_or(1) << 8));
            }
        }
    }
    if !readers.is_empty() {
        std::thread::spawn(|| share_input(readers));
    }
    statuses.splice(..0, watch.wait(&mut children, orders.stops_at_failure, || ()));
    TASKS_HAVE_ENDED.store(true, Ordering::Relaxed);
    copiers.into_iter().for_each(|copier| _ = copier.join());
    report_failures(&node, ranks.zip(statuses.iter().copied()));
    Ok(super::end_like(statuses.into_iter().max_by_key(|&status| super::code_of(status)).unwrap_or_default()))
}

static TASKS_HAVE_ENDED: AtomicBool = AtomicBool::new(false);

/// Once the tasks have ended, it ends with what is in the pipe, though a process that they left may hold that open.
struct TasksOutput(io::Take<io::PipeReader>);

impl Read for TasksOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.0.limit() > LARGEST_PIPE {
            if TASKS_HAVE_ENDED.load(Ordering::Relaxed) {
                self.0.set_limit(rustix::io::ioctl_fionread(self.0.get_ref())?);
            } else if poll(&mut [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)], 200u16) == Ok(1) {
                break;
            }
        }
        self.0.read(buffer)
    }
}

fn copy_labelled(from: io::PipeReader, mut to: File, label: String) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let (mut from, mut line) =
            (BufReader::new(TasksOutput(from.take(u64::MAX))), label.clone().into_bytes());
        while (&mut from).take(LONGEST_LINE).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            // The task must not be left blocked on a file that is full.
            let _ = to.write_all(&line);
            line.truncate(label.len());
        }
    })
}

fn share_input(mut readers: Vec<ChildStdin>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        readers.retain_mut(|reader| reader.write_all(&buffer[..length]).is_ok());
    }
}

fn report_failures(node: &str, statuses: impl Iterator<Item = (u32, ExitStatus)>) {
    let mut failures = BTreeMap::<_, Vec<u64>>::new();
    for (rank, status) in statuses.filter(|(_, status)| !status.success()) {
        let how = match status.signal() {
            None => format!("Exited with exit code {}", super::code_of(status)),
            Some(signal) => {
                let words = [
                    (1, "Hangup"),
                    (2, "Interrupt"),
                    (6, "Aborted"),
                    (9, "Killed"),
                    (11, "Segmentation fault"),
                    (15, "Terminated"),
                ];
                words
                    .into_iter()
                    .find(|&(number, _)| number == signal)
                    .map_or(format!("Signal {signal}"), |(_, word)| word.into())
            }
        };
        failures.entry(how).or_default().push(rank.into());
    }
    for (how, ranks) in failures {
        let plural = if ranks.len() == 1 { "" } else { "s" };
        Fault::error(format!("{node}: task{plural} {}: {how}", show_ranges(ranks, 0, usize::MAX)))
            .report("srun");
    }
}
