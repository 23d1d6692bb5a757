use std::io::{BufRead, BufReader};

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn the_queue_and_the_history_survive_a_stop() {
    let lab = Lab::up("--cpus 1");
    lab.ok("run -- echo history");
    let running = lab.submit("-- sleep 600");
    let queued = lab.submit("--group a --array 1-2 -- echo queued");
    let dependent = lab.submit(&format!("--after {queued} -- true"));
    let held = lab.submit("--hold -- true");
    lab.fails("down", &["running 1 task", "--cancel"]);
    lab.ok("down --cancel");
    lab.fails(
        "nodes",
        &[
            "no cluster is running",
            "its jobs and their output are kept",
            "weir up",
        ],
    );

    // A cluster that starts by itself has the options that it last had.
    assert_eq!(lab.submit("-- true"), held + 1);
    assert_eq!(lab.json("nodes")[0]["resources"]["cpu"], 1);
    lab.ok(&format!("wait {dependent}"));
    assert_eq!(
        (lab.ok("logs 1"), lab.ok(&format!("logs {queued}"))),
        ("history\n".into(), "queued\nqueued\n".into())
    );
    assert!(lab.job(running)["state"] == "cancelled" && lab.job(held)["held"] == true);
}

#[test]
fn a_running_task_outlives_a_crash_and_keeps_its_gpus() {
    let lab = Lab::up("--cpus 4 --gpus 2");
    lab.submit("--gpus 1 -- sh -c 'echo $$ >> pid; echo before; while [ ! -e go ]; do sleep 0.02; done; echo after; exit 7'");
    lab.pid_in("pid");
    let next = lab.submit("--gpus 2 -- test -e go");
    lab.crash();
    lab.ok("up --detach --cpus 4 --gpus 2");
    assert!(lab.job(1)["state"] == "running" && lab.job(next)["state"] == "waiting");
    lab.ok(&format!("hold {next}"));
    assert_eq!(
        lab.ok("run --gpus 1 -- printenv CUDA_VISIBLE_DEVICES"),
        "1\n"
    );
    lab.ok(&format!("release {next}"));
    lab.write("go", "");
    assert!(lab.ended(1)["exit_code"] == 7 && lab.ended(next)["state"] == "succeeded");
    assert_eq!(
        (lab.ok("logs 1"), lab.lines("pid").len()),
        ("before\nafter\n".into(), 1)
    );
}

#[test]
fn a_jobs_age_and_its_reservation_outlive_a_crash() {
    let lab = Lab::with_config("--cpus 2", "policy.turn_after = '8s'");
    let running = lab.submit(&format!("--time 1h -- {UNTIL_GO}"));
    let large = lab.submit("--cpus 2 -- true");
    lab.ok("run -- true");
    let reason = |id| lab.job(id)["reason"]["code"].clone();
    eventually("the large job has waited turn_after", || {
        reason(large) == "holding"
    });
    lab.crash();
    lab.ok("up --detach --cpus 2 --config config.toml");
    let small = lab.submit("-- true");
    assert_eq!(
        [reason(large), reason(small)],
        ["holding", "held_for_other"]
    );
    lab.write("go", "");
    assert!(lab.ended(running)["state"] == "succeeded" && lab.ended(large)["state"] == "succeeded");
}

#[test]
fn a_wait_counts_from_its_submission_or_its_release_and_not_from_a_restart() {
    let lab = Lab::with_config("--cpus 1", "policy.turn_after = '60s'");
    lab.submit(&format!("-- {UNTIL_GO}"));
    let [submitted, released] =
        ["", "--hold"].map(|options| lab.submit(&format!("{options} -- true")));
    let pause = || std::thread::sleep(std::time::Duration::from_secs(3));
    pause();
    lab.ok(&format!("release {released}"));
    pause();
    lab.crash();
    lab.ok("up --detach --cpus 1 --config config.toml");
    let [submitted, released] = [submitted, released].map(|id| {
        let why = lab.ok(&format!("why {id}"));
        let span = why
            .split("overdue in ")
            .nth(1)
            .expect(&why)
            .split('s')
            .next()
            .unwrap();
        span.parse::<f64>().expect(&why)
    });
    assert!(
        released <= 57.5 && submitted <= released - 2.0,
        "{submitted} and {released}"
    );
}

#[test]
fn an_exit_while_the_cluster_is_down_is_recorded_once() {
    let lab = Lab::up("");
    lab.submit("-- sh -c 'echo $$ >> pid; while [ ! -e go ]; do sleep 0.02; done; exit 5'");
    let pid = lab.pid_in("pid");
    lab.crash();
    lab.write("go", "");
    eventually("the task ends", || !is_alive(pid));
    for _ in 0..2 {
        lab.ok("up --detach");
        assert_eq!(lab.ended(1)["exit_code"], 5);
        lab.crash();
    }
    assert_eq!(lab.lines("pid").len(), 1);
}

#[test]
fn crashes_amid_short_tasks_lose_none_and_repeat_none() {
    let lab = Lab::up("--cpus 4");
    lab.submit("--array 1-3000 -- sh -c 'echo $WEIR_TASK >> ran'");
    for progress in (1..=8).map(|round| round * 300) {
        eventually("more tasks run", || lab.lines("ran").len() >= progress);
        lab.crash();
        lab.ok("up --detach --cpus 4");
    }
    lab.ok("wait 1");
    let mut ran: Vec<u32> = lab
        .lines("ran")
        .iter()
        .map(|line| line.parse().unwrap())
        .collect();
    ran.sort_unstable();
    assert!(ran == (1..=3000).collect::<Vec<_>>());
    assert_eq!(lab.json("nodes")[0]["grants"], 0);
}

#[test]
fn run_rides_out_a_restart() {
    let lab = Lab::up("");
    let mut run =
        lab.spawn("run -- sh -c 'echo before; while [ ! -e go ]; do sleep 0.02; done; echo after'");
    let mut lines = BufReader::new(run.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "before");
    let pid = lab.pid_in("home/weir.pid");
    signal(pid, Signal::SIGTERM);
    eventually("the cluster stops", || !is_alive(pid));
    lab.ok("up --detach");
    lab.write("go", "");
    assert_eq!(lines.collect::<Vec<_>>(), ["after"]);
    assert!(run.wait().unwrap().success());
}

#[test]
fn a_node_that_has_forgotten_its_tasks_does_not_run_them_again() {
    let lab = Lab::up("");
    lab.submit("-- sh -c 'echo $$ >> pid; echo $PPID > supervisor; exec sleep 600'");
    let pids = [lab.pid_in("supervisor"), lab.pid_in("pid")];
    // What a power cut does: everything dies, and what was not synced is gone.
    lab.crash();
    pids.into_iter()
        .for_each(|pid| signal(pid, Signal::SIGKILL));
    std::fs::remove_dir_all(lab.path("home/node")).unwrap();
    lab.ok("up --detach");
    assert_eq!(lab.ended(1)["reason"]["code"], "lost");
    assert_eq!(lab.lines("pid").len(), 1);
}

#[test]
fn a_damaged_or_newer_store_is_refused_and_left_alone() {
    let lab = Lab::up("");
    lab.ok("run -- true");
    lab.ok("down");
    let mut store = std::fs::read(lab.path("home/weir.db")).unwrap();
    let _ = std::fs::remove_file(lab.path("home/weir.db-wal"));
    // SQLite keeps `user_version` in bytes 60 to 63 of its header.
    store[63] = 99;
    lab.write("home/weir.db", &store);
    lab.fails("up --detach", &["format 99", "newer weir"]);
    store[..16].fill(0);
    lab.write("home/weir.db", &store);
    lab.fails("submit -- true", &["weir.db", "damaged"]);
    assert!(std::fs::read(lab.path("home/weir.db")).unwrap() == store);
}

#[test]
fn a_full_disk_refuses_new_work_and_loses_none() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let script = r#"
        mkdir home && mount -t tmpfs -o size=8m,mode=700 tmpfs home && "$WEIR" up --detach || exit
        "$WEIR" submit --hold -- echo kept
        cat /dev/zero > home/filler
        "$WEIR" submit -- echo refused || echo no
        rm home/filler
        "$WEIR" release 1 && "$WEIR" logs -f 1 && "$WEIR" submit -- true
        "$WEIR" down --cancel"#;
    let output = lab
        .program("unshare")
        .args(["--mount", "sh", "-c", script])
        .output()
        .unwrap();
    assert_eq!(
        text(&output.stdout),
        "1\nno\nkept\n2\n",
        "{}",
        text(&output.stderr)
    );
    assert!(
        text(&output.stderr).contains("disk is full"),
        "{}",
        text(&output.stderr)
    );
}
