//! The options of sbatch, salloc and srun.

use crate::fault::Fault;
use crate::getopt::{Given, Setting, Syntax};

const USED: &str = "A/account= b/begin= D/chdir= M/clusters= cluster= comment= C/constraint= cpus-per-gpu= c/cpus-per-task=
    d/dependency= m/distribution= x/exclude= exclusive? G/gpus= gpus-per-node= gpus-per-task= gres= H/hold J/job-name= mem= mem-per-cpu=
    mem-per-gpu= mincpus= nice? w/nodelist= N/nodes= n/ntasks= ntasks-per-gpu= ntasks-per-node= tasks-per-node= O/overcommit
    p/partition= Q/quiet signal= t/time= cores-per-socket= B/extra-node-info= gpu-bind= k/no-kill? sockets-per-node= spread-job
    threads-per-core=";
const IGNORED: &str = "acctg-freq= contiguous delay-boot= gpu-freq= gres-flags= hint= mail-type= mail-user= mcs-label= mem-bind=
    ntasks-per-core= ntasks-per-socket= s/oversubscribe prefer= profile= q/qos= switches= time-min= use-min-nodes v/verbose
    wait-all-nodes= wckey=";
const REFUSED: &str = "bb= bbf= cluster-constraint= container= S/core-spec= cpu-freq= deadline= gid= gpus-per-socket= L/licenses=
    network= F/nodefile= power= priority= reboot reservation= test-only thread-spec= tmp= uid=";

pub const SBATCH: Syntax = Syntax {
    command: "sbatch",
    used: &[
        USED,
        "a/array= e/error= export= get-user-env? ignore-pbs i/input= kill-on-invalid-dep= no-requeue open-mode= o/output= parsable
        propagate? requeue W/wait wrap=",
    ],
    ignored: &[IGNORED, "cpu-bind="],
    refused: &[REFUSED, "batch= export-file="],
    stops_at_operand: true,
};

pub const SALLOC: Syntax = Syntax {
    command: "salloc",
    used: &[USED, "I/immediate? K/kill-command?"],
    ignored: &[IGNORED, "bell get-user-env? no-bell"],
    refused: &[REFUSED, "no-shell propagate? x11?"],
    stops_at_operand: true,
};

pub const SRUN: Syntax = Syntax {
    command: "srun",
    used: &[
        USED,
        "e/error= export= I/immediate? i/input= jobid= K/kill-on-bad-exit? l/label mpi= open-mode= o/output= overlap pty
        exact E/preserve-env propagate? quit-on-interrupt u/unbuffered whole W/wait=",
    ],
    ignored: &[
        IGNORED,
        "accel-bind= cpu-bind= cpu_bind= X/disable-status external-launcher get-user-env? msg-timeout= slurmd-debug= T/threads=",
    ],
    refused: &[
        REFUSED,
        "bcast? compress? epilog= het-group= multi-prog Z/no-allocate prolog= r/relative= resv-ports? task-epilog= task-prolog= x11?",
    ],
    stops_at_operand: true,
};

pub const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

/// One source may override another's way of asking for memory, but may not have two itself.
pub fn one_memory(given: Given) -> Result<Given, Fault> {
    match MEMORY.iter().filter(|name| given.has(name)).count() {
        0 | 1 => Ok(given),
        _ => Err(Fault::fatal(
            "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.",
        )),
    }
}

/// With a fixed number of nodes and no count of tasks, Slurm runs a task for each socket, core and thread that was asked
/// for. srun does so only if all three were.
pub fn with_tasks_for_sockets(mut given: Given, needs_all_three: bool) -> Result<Given, Fault> {
    let is_counted = [
        "ntasks",
        "ntasks-per-node",
        "tasks-per-node",
        "ntasks-per-gpu",
        "gpus-per-task",
    ]
    .map(|name| given.has(name));
    let nodes = node_count(&given)?.filter(|(least, most)| least == most);
    let Some((nodes, _)) = nodes.filter(|_| !is_counted.contains(&true)) else {
        return Ok(given);
    };

    let mut joined = given.get("extra-node-info").unwrap_or_default().split(':');
    let mut factors = Vec::new();
    for name in ["sockets-per-node", "cores-per-socket", "threads-per-core"] {
        // A part may be `*`, which asks for nothing, or a range, of which the least counts.
        let text = given.get(name).or(joined.next()).unwrap_or_default();
        factors.extend(
            text.split('-')
                .next()
                .and_then(|least| least.parse::<u32>().ok()),
        );
    }
    if factors.len() == 3 || (!factors.is_empty() && !needs_all_three) {
        let tasks = factors.into_iter().fold(nodes, u32::saturating_mul);
        given
            .options
            .push(Setting::new("ntasks", tasks.to_string()));
    }
    Ok(given)
}

const MOST: u32 = 1 << 24;

pub fn count(given: &Given, names: &[&str]) -> Result<Option<u32>, Fault> {
    let read = |(name, text): (&str, &str)| {
        let count = text.parse().ok().filter(|count| (1..=MOST).contains(count));
        count.ok_or_else(|| Fault::error(format!("Invalid numeric value \"{text}\" for --{name}.")))
    };
    given.last_of(names).map(read).transpose()
}

/// The least and the most, from `2` or `2-4`.
pub fn node_count(given: &Given) -> Result<Option<(u32, u32)>, Fault> {
    let read = |text: &str| {
        let (least, most) = text.split_once('-').unwrap_or((text, text));
        let range = least
            .parse()
            .ok()
            .zip(most.parse().ok())
            .filter(|&(least, most)| 0 < least && least <= most && most <= MOST);
        range.ok_or_else(|| {
            Fault::error(format!("\"{text}\" is not a valid node count")).with_code(255)
        })
    };
    given.get("nodes").map(read).transpose()
}

pub fn hosts(given: &Given, name: &str) -> Result<Vec<String>, Fault> {
    let text = match given.get(name).unwrap_or_default() {
        path if path.contains('/') => {
            weir_protocol::text::read_file(given.bytes(name).unwrap_or_default().as_ref(), 1 << 20)?
        }
        list => list.into(),
    };
    let (mut hosts, mut seen) = (
        crate::values::hosts::expand(&text).ok_or_else(|| Fault::invalid(name))?,
        std::collections::HashSet::new(),
    );
    hosts.retain(|host| seen.insert(host.clone()));
    Ok(hosts)
}
