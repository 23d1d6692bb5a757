use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn a_gang_starts_together_and_its_tasks_can_meet() {
    let lab = Lab::up("--cpus 4 --gpus 4");
    let blocker = lab.submit(&format!("--cpus 2 -- {UNTIL_GO}"));
    lab.write(
        "meet.sh",
        r#"echo $RANK $PET_NODE_RANK $WEIR_TASK $WORLD_SIZE $PET_NNODES $WEIR_GANG_SIZE $LOCAL_RANK $PET_NPROC_PER_NODE
           echo $MASTER_ADDR:$MASTER_PORT $PET_MASTER_ADDR:$PET_MASTER_PORT $WEIR_NODES >> meetings
           touch here$RANK; until [ -e here0 -a -e here1 -a -e here2 ]; do sleep 0.02; done"#,
    );
    let gang = lab
        .command("submit --gang 3 --gpus 1 -- sh meet.sh")
        .env("RANK", "7")
        .output()
        .unwrap();
    assert_eq!(text(&gang.stdout), "2\n");
    assert!(lab.job(2)["state"] == "waiting" && lab.job(blocker)["state"] == "running");
    lab.write("go", "");
    assert_eq!(
        lab.ok("logs -f 2"),
        "0 0 0 3 3 3 0 1\n1 1 1 3 3 3 0 1\n2 2 2 3 3 3 0 1\n"
    );

    let meetings = lab.lines("meetings");
    let [address, for_torchrun, nodes] = meetings[0].split(' ').collect::<Vec<_>>()[..] else {
        panic!("{meetings:?}")
    };
    assert!(meetings.iter().all(|line| *line == meetings[0]) && address == for_torchrun);
    assert_eq!(lab.json("nodes")[0]["name"], nodes);
    std::net::TcpListener::bind(address).unwrap();
}

#[test]
fn when_one_task_fails_the_rest_are_stopped_and_a_retry_reruns_them_all() {
    let lab = Lab::up("--cpus 3");
    lab.write(
        "flaky.sh",
        r#"echo $WEIR_ATTEMPT.$RANK; echo $$ >> pids$WEIR_JOB; [ $WEIR_ATTEMPT = 2 ] && exit
           case $RANK in 0) ;; 1) until [ $(wc -l < pids$WEIR_JOB) = 3 ]; do sleep 0.02; done; exit 5;; 2) sleep 600;; esac"#,
    );
    assert_eq!(
        lab.output("run --gang 3 -- sh flaky.sh").status.code(),
        Some(5)
    );
    assert!(
        lab.lines("pids1")
            .iter()
            .all(|pid| !is_alive(pid.parse().unwrap()))
    );
    assert!(lab.job(1)["state"] == "failed" && lab.job(1)["tasks"]["failed"] == 1);
    assert_eq!(
        lab.ok("run --gang 3 --retries 1 -- sh flaky.sh"),
        "1.0\n2.0\n1.1\n2.1\n1.2\n2.2\n"
    );
}

#[test]
fn a_gang_that_cannot_pack_is_refused_with_the_numbers() {
    let lab = Lab::up("--cpus 8");
    lab.fails(
        "submit --gang 3 --cpus 3 -- true",
        &["3 tasks", "only 2", "--gang 2"],
    );
    lab.fails("submit --gang 0 -- true", &["0 tasks", "1 to 10000"]);
    lab.fails(
        "submit --gang 2 --array 1-2 -- true",
        &["--gang", "--array"],
    );
}

#[test]
fn room_is_held_for_a_gang_and_only_short_work_gets_in() {
    let lab = Lab::up("--cpus 4");
    lab.submit(&format!("--cpus 2 --time 1h -- {UNTIL_GO}"));
    let gang = lab.submit("--gang 4 -- true");
    let long = lab.submit("--time 2h -- true");
    lab.ok("run --time 30m -- true");
    assert!(lab.job(gang)["reason"]["code"] == "holding" && lab.job(long)["state"] == "waiting");

    let (holder, kept_out) = (
        lab.json(&format!("why {gang}")),
        lab.ok(&format!("why {long}")),
    );
    let wait = holder["starts_by"].as_f64().unwrap() - lab.job(1)["started_at"].as_f64().unwrap();
    assert!(
        (wait - 3600.0).abs() < 1.0 && holder["holders"][0]["job"] == 1,
        "{holder}"
    );
    assert!(
        kept_out.contains("held for job 2") && kept_out.contains("--time within 59m"),
        "{kept_out}"
    );
    lab.write("go", "");
    lab.ok("wait --all");
    assert!(lab.job(gang)["started_at"].as_f64() <= lab.job(long)["started_at"].as_f64());
}

#[test]
fn a_gang_that_breaks_while_the_cluster_is_down_is_stopped_when_it_is_back() {
    let lab = Lab::up("--cpus 2");
    lab.submit("--gang 2 -- sh -c 'echo $$ > pid$RANK; exec sleep 600'");
    let pids = [lab.pid_in("pid0"), lab.pid_in("pid1")];
    lab.crash();
    signal(pids[0], Signal::SIGKILL);
    lab.ok("up --detach");
    assert!(lab.ended(1)["exit_code"] == 137 && !is_alive(pids[1]));
}
