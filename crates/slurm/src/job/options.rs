//! The options of sbatch, salloc and srun.

use crate::fault::Fault;
use crate::getopt::{Given, Syntax};

const USED: &str = "A/account= b/begin= D/chdir= M/clusters= cluster= comment= C/constraint= cpus-per-gpu= c/cpus-per-task=
    d/dependency= m/distribution= x/exclude= exclusive? G/gpus= gpus-per-node= gpus-per-task= gres= H/hold J/job-name= mem= mem-per-cpu=
    mem-per-gpu= mincpus= nice? w/nodelist= N/nodes= n/ntasks= ntasks-per-gpu= ntasks-per-node= tasks-per-node= O/overcommit
    p/partition= Q/quiet signal= t/time=";
const IGNORED: &str = "acctg-freq= contiguous cores-per-socket= delay-boot= B/extra-node-info= get-user-env? gpu-bind=
    gpu-freq= gres-flags= hint= mail-type= mail-user= mcs-label= mem-bind= k/no-kill? ntasks-per-core= ntasks-per-socket=
    s/oversubscribe prefer= profile= q/qos= sockets-per-node= spread-job switches= threads-per-core= time-min= use-min-nodes
    v/verbose wait-all-nodes= wckey=";
const REFUSED: &str = "bb= bbf= cluster-constraint= container= S/core-spec= cpu-freq= deadline= gid= gpus-per-socket= L/licenses=
    network= F/nodefile= power= priority= propagate? reboot reservation= test-only thread-spec= tmp= uid=";

pub const SBATCH: Syntax = Syntax {
    command: "sbatch",
    used: &[
        USED,
        "a/array= e/error= export= ignore-pbs i/input= kill-on-invalid-dep= no-requeue open-mode= o/output= parsable requeue W/wait wrap=",
    ],
    ignored: &[IGNORED, "cpu-bind="],
    refused: &[REFUSED, "batch= export-file="],
    stops_at_operand: true,
};

pub const SALLOC: Syntax = Syntax {
    command: "salloc",
    used: &[USED, "I/immediate?"],
    ignored: &[IGNORED, "bell no-bell K/kill-command?"],
    refused: &[REFUSED, "no-shell x11?"],
    stops_at_operand: true,
};

pub const SRUN: Syntax = Syntax {
    command: "srun",
    used: &[
        USED,
        "e/error= export= I/immediate? i/input= jobid= K/kill-on-bad-exit? l/label mpi= open-mode= o/output= overlap pty",
    ],
    ignored: &[
        IGNORED,
        "accel-bind= cpu-bind= cpu_bind= X/disable-status exact external-launcher msg-timeout= E/preserve-env
        quit-on-interrupt slurmd-debug= T/threads= u/unbuffered whole W/wait=",
    ],
    refused: &[
        REFUSED,
        "bcast? compress? epilog= het-group= multi-prog Z/no-allocate prolog= r/relative= resv-ports? task-epilog= task-prolog= x11?",
    ],
    stops_at_operand: true,
};

/// Each follows `SBATCH_`, `SALLOC_` or, for srun, `SLURM_`.
pub const VARIABLES: &str = "ACCOUNT:account ARRAY_INX:array CLUSTERS:clusters CONSTRAINT:constraint CONTAINER:container
    EXCLUSIVE:exclusive PARTITION:partition QOS:qos RESERVATION:reservation SIGNAL:signal TIMELIMIT:time OPEN_MODE:open-mode";

/// srun does not read these, as inside a job they describe that job.
pub const SIZE_VARIABLES: &str = "CPUS_PER_GPU:cpus-per-gpu ERROR:error EXPORT:export GPUS:gpus GPUS_PER_NODE:gpus-per-node
    GPUS_PER_TASK:gpus-per-task GRES:gres IGNORE_PBS:ignore-pbs INPUT:input JOB_NAME:job-name MEM_PER_CPU:mem-per-cpu
    MEM_PER_GPU:mem-per-gpu MEM_PER_NODE:mem NO_REQUEUE:no-requeue OUTPUT:output OVERCOMMIT:overcommit REQUEUE:requeue WAIT:wait";

pub const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];

/// One source may override another's way of asking for memory, but may not have two itself.
pub fn one_memory(given: Given) -> Result<Given, Fault> {
    match MEMORY.iter().filter(|name| given.has(name)).count() {
        0 | 1 => Ok(given),
        _ => Err(Fault::fatal("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")),
    }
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
        range.ok_or_else(|| Fault::error(format!("\"{text}\" is not a valid node count")).with_code(255))
    };
    given.get("nodes").map(read).transpose()
}

pub fn hosts(given: &Given, name: &str) -> Result<Vec<String>, Fault> {
    let text = match given.get(name).unwrap_or_default() {
        path if path.contains('/') => weir_api::text::read_file(path.as_ref(), 1 << 20)?,
        list => list.into(),
    };
    let (mut hosts, mut seen) = (
        crate::values::hosts::expand(&text).ok_or_else(|| Fault::invalid(name))?,
        std::collections::HashSet::new(),
    );
    hosts.retain(|host| seen.insert(host.clone()));
    Ok(hosts)
}
