//! The command of a Slurm job. On the first node it runs the script; on the others it holds the room for steps.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use weir_api::agent::GROUP_VARIABLE;
use weir_api::limits::MAX_ARGUMENT_BYTES;
use weir_api::text::OsText;
use weir_api::{Submission, TaskAction, users};

use super::{ORDERS, Watch, variable};
use crate::commands::scancel::signal_steps;
use crate::fault::Fault;
use crate::job::allocation::{Allocation, set};
use crate::job::plan::{Files, PARTITION_TAG, Plan, Warning};
use crate::values::time;

pub const WORD: &str = "slurm-job";
/// Slurm records a script that could not be started as killed by this signal.
const LAUNCH_FAILURE: i32 = 53;

#[derive(Serialize, Deserialize)]
struct Orders {
    /// Without what only the node knows.
    allocation: Allocation,
    time_limit: Option<f64>,
}

fn script_variable(number: usize) -> String {
    format!("{ORDERS}_{number}")
}

pub fn prepare(job: &mut Submission, plan: &Plan, script: Option<&[u8]>) {
    let (name, partition) = (job.name.clone().unwrap_or_default(), job.tags.get(PARTITION_TAG).cloned());
    let allocation =
        Allocation { name, partition, array: job.array.clone(), plan: plan.clone(), ..Allocation::default() };
    let orders =
        serde_json::to_string(&Orders { allocation, time_limit: job.time_limit }).expect("it is plain text");
    job.environment.retain(|entry| !entry.variable().starts_with(ORDERS.as_bytes()));
    job.environment.push(format!("{ORDERS}={orders}").into());
    let parts = script.unwrap_or_default().chunks(MAX_ARGUMENT_BYTES - 64).enumerate();
    job.environment.extend(
        parts.map(|(number, part)| OsText([script_variable(number).as_bytes(), b"=", part].concat())),
    );
}

pub fn run(arguments: &[OsString]) -> Result<u8, Fault> {
    let (began, Orders { mut allocation, time_limit }) = (Instant::now(), super::orders()?);
    let task = variable("WEIR_TASK").unwrap_or(0);
    if allocation.array.is_none() && task > 0 {
        loop {
            std::thread::park();
        }
    }
    let nodes = variable::<String>("WEIR_NODES").or(variable("WEIR_NODE")).unwrap_or_default();
    allocation = Allocation {
        id: variable("WEIR_JOB").unwrap_or(0),
        user: users::name_of(nix::unistd::getuid()),
        group: variable(GROUP_VARIABLE).unwrap_or_default(),
        index: task,
        attempt: variable("WEIR_ATTEMPT").unwrap_or(1),
        nodes: nodes.split(',').map(String::from).collect(),
        ..allocation
    };
    let deadline = time_limit.map(|seconds| began + Duration::from_secs_f64(seconds));
    if allocation.plan.is_batch {
        return run_script(&allocation, arguments, deadline).or_else(|fault| {
            fault.report("slurmstepd");
            signal_hook::low_level::raise(LAUNCH_FAILURE).map(|()| 1).map_err(Fault::from)
        });
    }
    warn_later(&allocation, deadline, None);
    Ok(io::stdin().lines().next().and_then(|line| line.ok()?.parse().ok()).unwrap_or(1))
}

fn run_script(
    allocation: &Allocation,
    arguments: &[OsString],
    deadline: Option<Instant>,
) -> Result<u8, Fault> {
    let (plan, node) = (&allocation.plan, &allocation.nodes[0]);
    let files =
        Files { output: Some(plan.output_pattern(allocation.array.is_some()).into()), ..plan.files.clone() };
    let [input, output, error] =
        super::open_files(&files, &plan.folder, allocation.pattern_values(), |_| allocation.attempt == 1)?;
    let mut log = error.expect("it has a pattern");
    let error = log.try_clone()?;
    let mut complain =
        |message: &str| _ = log.write_all(format!("slurmstepd-{node}: error: {message}\n").as_bytes());
    super::enter(&plan.folder).iter().for_each(|message| complain(message));

    // In memory it needs no clearing up, and no folder from which programs may be run.
    let script =
        (0..).map_while(|number| std::env::var_os(script_variable(number))).flat_map(OsString::into_vec);
    let mut copy = File::from(memfd_create("slurm_script", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    let script: Vec<_> = script.collect();
    copy.write_all(&script)?;
    let mut command = interpreter(&script);
    command.arg(format!("/proc/{}/fd/{}", std::process::id(), copy.as_raw_fd())).args(arguments);
    command
        .stdin(input.map_or(Stdio::null(), Stdio::from))
        .stdout(output.expect("it has a pattern"))
        .stderr(error);
    let folder = std::env::current_dir().ok().and_then(|folder| set(folder.display()));
    let own = vec![("HOSTNAME", set(node)), ("ENVIRONMENT", set("BATCH")), ("PWD", folder)];
    super::apply(&mut command, [allocation.variables(), super::place(node, 0, 0..1, 0), own].concat());

    let mut watch = Watch::new()?;
    let child = match command.spawn() {
        Ok(child) => child,
        Err(cause) => {
            complain(&format!(
                "execve(): bad interpreter({}): {}",
                command.get_program().display(),
                super::describe(&cause)
            ));
            return Ok(2);
        }
    };
    warn_later(allocation, deadline, Some(Pid::from_raw(child.id() as i32)));
    let mut is_told = false;
    let statuses = watch.wait(&mut [child], false, || {
        // The supervisor's clock started a moment before ours.
        let is_late = deadline.is_some_and(|deadline| Instant::now() + Duration::from_secs(1) >= deadline);
        let (cause, at) =
            (if is_late { " DUE TO TIME LIMIT" } else { "" }, time::show(Some(time::now()), ""));
        if !std::mem::replace(&mut is_told, true) {
            complain(&format!("*** JOB {} ON {node} CANCELLED AT {at}{cause} ***", allocation.raw_id()));
        }
    });
    Ok(super::end_like(statuses[0]))
}

/// The first line, read as the kernel would: a program, and at most one argument.
fn interpreter(script: &[u8]) -> Command {
    let line = String::from_utf8_lossy(script.split(|&byte| byte == b'\n').next().unwrap_or_default());
    let line = line.trim_start_matches("#!").trim();
    let (program, argument) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let mut command = Command::new(program);
    command.args(Some(argument.trim()).filter(|argument| !argument.is_empty()));
    command
}

fn warn_later(allocation: &Allocation, deadline: Option<Instant>, script: Option<Pid>) {
    let Some((Warning { signal, seconds, is_for_script }, deadline)) = allocation.plan.warning.zip(deadline)
    else {
        return;
    };
    let (job, task) = (allocation.id, allocation.array.as_ref().map(|_| allocation.index));
    std::thread::spawn(move || {
        // One that is due at once still leaves time to set a trap for it.
        let wait = deadline.saturating_duration_since(Instant::now() + Duration::from_secs(seconds));
        std::thread::sleep(wait.max(Duration::from_secs(5)));
        match script.filter(|_| is_for_script) {
            Some(script) => drop(kill(script, Signal::try_from(i32::from(signal)).ok())),
            None => drop(weir_console::block_on(async {
                let mut client = crate::connect()?;
                weir_console::patiently(async || {
                    signal_steps(
                        &mut client,
                        job,
                        |within| task.is_none() || within.task == task,
                        TaskAction::Signal(signal),
                    )
                    .await
                })
                .await
            })),
        }
    });
}
