use nix::sys::signal::Signal;

use crate::harness::*;

/// A shell that starts a shell that starts a sleeper in a new session, deaf to SIGTERM.
const STUBBORN: &str = r#"
sh -c 'setsid sh -c "trap \"\" TERM; echo \$\$ > sleeper; exec sleep 600" &'
echo $$ > top
while [ ! -e go ]; do sleep 0.02; done
"#;

fn the_whole_tree_goes_before_the_gpu_is_reused(end_it: impl Fn(&Lab)) {
    let lab = Lab::with_config("--cpus 2 --gpus 1", "policy.grace = '0.3s'");
    lab.write("stubborn.sh", STUBBORN);
    lab.submit("--gpus 1 -- sh stubborn.sh");
    let sleeper = lab.pid_in("sleeper");
    let next = lab.submit(&format!("--gpus 1 -- test ! -e /proc/{sleeper}"));
    lab.pid_in("top");
    assert_eq!(lab.job(next)["state"], "waiting");
    end_it(&lab);
    assert_eq!(lab.ended(next)["state"], "succeeded");
}

#[test]
fn cancelling_stops_every_descendant() {
    the_whole_tree_goes_before_the_gpu_is_reused(|lab| drop(lab.ok("cancel 1")));
}

#[test]
fn killing_the_top_process_stops_every_descendant() {
    the_whole_tree_goes_before_the_gpu_is_reused(|lab| signal(lab.pid_in("top"), Signal::SIGKILL));
}

#[test]
fn a_clean_exit_stops_every_descendant() {
    the_whole_tree_goes_before_the_gpu_is_reused(|lab| lab.write("go", ""));
}

#[test]
fn a_time_limit_warns_and_then_kills() {
    let lab = Lab::with_config("", "policy.grace = '0.3s'");
    let id =
        lab.submit("--time 1s -- sh -c 'trap \"echo warned\" TERM; while :; do sleep 0.05; done'");
    let job = lab.ended(id);
    assert!(
        job["state"] == "failed"
            && job["exit_code"] == 124
            && job["reason"]["code"] == "time_limit",
        "{job}"
    );
    assert!(lab.ok("logs 1 --stdout").contains("warned"));
}

#[test]
fn no_gpu_has_two_owners() {
    let lab = Lab::up("--cpus 8 --gpus 4");
    let own = "for gpu in $(echo $CUDA_VISIBLE_DEVICES | tr , \" \"); do mkdir gpu$gpu || exit 1; mine=\"$mine gpu$gpu\"; done";
    lab.write(
        "claim.sh",
        format!("{own}\necho $CUDA_VISIBLE_DEVICES | tr , '\\n' >> seen; sleep 0.03; rmdir $mine"),
    );
    lab.submit("--group a --gpus 1 --array 1-40 -- sh claim.sh");
    lab.submit("--group b --gpus 2 --array 1-20 -- sh claim.sh");
    lab.ok("wait --all");
    let mut seen = lab.lines("seen");
    assert_eq!(seen.len(), 80);
    seen.sort();
    seen.dedup();
    assert_eq!(seen, ["0", "1", "2", "3"]);
}

#[test]
fn a_task_that_reserves_no_memory_is_the_first_to_be_killed() {
    let lab = Lab::up("");
    let score = |line: &str| lab.ok(line).trim().parse::<i32>().unwrap();
    let unreserved = score("run -- cat /proc/self/oom_score_adj");
    let reserved = score("run --mem 10M -- cat /proc/self/oom_score_adj");
    assert!(
        unreserved >= 900 && reserved < unreserved,
        "{unreserved} {reserved}"
    );
}

#[test]
fn a_task_inherits_no_files_and_no_blocked_signals() {
    let lab = Lab::new();
    assert!(
        lab.program("sh")
            .args(["-c", "trap '' INT; \"$WEIR\" up --detach 7>held"])
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(lab.ok("run -- ls /proc/self/fd"), "0\n1\n2\n3\n");
    for line in lab
        .ok("run -- grep -E 'Sig(Blk|Ign)' /proc/self/status")
        .lines()
    {
        assert_eq!(u64::from_str_radix(&line[8..], 16).unwrap(), 0, "{line}");
    }
}

#[test]
fn a_task_whose_supervisor_dies_is_stopped_and_runs_again_only_if_it_may() {
    let lab = Lab::up("");
    let script = "sh -c 'echo $$ >> pids; [ $WEIR_ATTEMPT = 2 ] || { echo precious; sleep 0.2; kill -9 $PPID; sleep 600; }'";
    let job = lab.ended(lab.submit(&format!("-- {script}")));
    assert!(
        job["state"] == "failed" && job["reason"]["code"] == "lost",
        "{job}"
    );
    assert!(!is_alive(lab.pid_in("pids")));
    assert!(lab.ok("logs 1").starts_with("precious\n"));
    assert_eq!(
        lab.ended(lab.submit(&format!("--retries 1 -- {script}")))["state"],
        "succeeded"
    );
    assert_eq!(lab.lines("pids").len(), 3);
}

#[test]
fn tasks_sent_ahead_do_not_wait_behind_a_long_one() {
    let lab = Lab::up("--cpus 2");
    lab.write(
        "task.sh",
        "[ $WEIR_TASK != 200 ] || while [ ! -e go ]; do sleep 0.02; done",
    );
    let id = lab.submit("--array 1-400 -- sh task.sh");
    eventually("all the others end", || {
        lab.job(id)["tasks"]["succeeded"] == 399
    });
    lab.write("go", "");
    lab.ok("wait --all");
}

#[test]
fn a_helper_at_the_end_of_a_pipe_has_time_to_finish() {
    let lab = Lab::up("");
    lab.ok("run -- sh -c '(sleep 0.3; echo flushed > late) &'");
    assert_eq!(lab.read("late"), "flushed\n");
}

#[test]
fn a_job_that_was_stopped_never_has_exit_code_0() {
    let lab = Lab::up("");
    let polite = "sh -c 'trap \"exit 0\" TERM; echo $$ > pid$WEIR_JOB; sleep 600 & wait'";
    assert_eq!(
        lab.ended(lab.submit(&format!("--time 0.5s -- {polite}")))["exit_code"],
        124
    );
    lab.submit(&format!("-- {polite}"));
    lab.pid_in("pid2");
    lab.ok("cancel 2");
    assert!(lab.ended(2)["state"] == "cancelled" && lab.job(2)["exit_code"].is_null());
}

#[test]
fn a_node_hands_out_only_the_gpus_that_it_was_given() {
    let lab = Lab::new();
    let up = |options| {
        lab.command(options)
            .env("CUDA_VISIBLE_DEVICES", "2,5")
            .output()
            .unwrap()
    };
    refused(&up("up --detach --gpus 3"), &["3 GPUs", "2,5"]);
    assert!(up("up --detach --gpus 2").status.success());
    assert_eq!(
        lab.ok("run --gpus 2 -- printenv CUDA_VISIBLE_DEVICES"),
        "2,5\n"
    );
}
