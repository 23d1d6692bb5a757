use serde_json::json;

use crate::harness::*;

/// Each task runs until the test makes a file for it.
fn flood(lab: &Lab, group: &str, options: &str) -> u64 {
    let task = "sh -c 'while [ ! -e go-$WEIR_JOB-$WEIR_TASK ] && [ -d home ]; do sleep 0.05; done'";
    lab.submit(&format!(
        "--group {group} --array 1-100 {options} -- {task}"
    ))
}

#[test]
fn late_groups_get_the_room_that_comes_free_until_shares_are_equal() {
    let lab = Lab::up("--cpus 6");
    let first = flood(&lab, "a", "");
    assert_eq!(lab.group("a")["held"]["cpu"], 6);
    flood(&lab, "b", "");
    flood(&lab, "c", "");
    let a = lab.group("a");
    assert_eq!(
        [&a["demand"]["cpu"], &a["quota"]["cpu"], &a["held"]["cpu"]],
        [6, 2, 6]
    );
    assert!(
        lab.ok("groups")
            .contains(&format!("{}{}", "█".repeat(8), "▓".repeat(16)))
    );
    (1..=6).for_each(|task| lab.write(&format!("go-{first}-{task}"), ""));
    eventually("the first six end", || {
        lab.job(first)["tasks"]["succeeded"] == 6
    });
    assert_eq!(
        ["a", "b", "c"].map(|name| lab.group(name)["held"]["cpu"].clone()),
        [2, 2, 2]
    );
}

#[test]
fn a_stream_of_tiny_tasks_does_not_keep_a_newcomer_out() {
    let lab = Lab::up("--cpus 2");
    let stream = lab.submit("--group a --array 1-10000000 -- true");
    eventually("tasks are being sent ahead", || {
        lab.job(stream)["tasks"]["succeeded"].as_u64() > Some(200)
    });
    let late = flood(&lab, "b", "");
    eventually("the newcomer runs", || {
        lab.job(late)["tasks"]["running"] == 1
    });
    let before = lab.job(stream)["tasks"]["succeeded"].as_u64().unwrap();
    eventually("the stream goes on", || {
        lab.job(stream)["tasks"]["succeeded"].as_u64() > Some(before + 200)
    });
    assert_eq!(lab.job(late)["tasks"]["running"], 1);
}

#[test]
fn priority_orders_a_users_jobs_but_gives_no_claim_on_another_group() {
    let lab = Lab::up("--cpus 1");
    lab.submit(&format!("--group a -- {UNTIL_GO}"));
    for (group, priority) in [("a", -1), ("a", 0), ("a", 9), ("b", -5)] {
        lab.submit(&format!(
            "--group {group} --priority {priority} -- sh -c 'echo {group}{priority} >> order'"
        ));
    }
    lab.write("go", "");
    lab.ok("wait --all");
    assert_eq!(lab.lines("order"), ["b-5", "a9", "a0", "a-1"]);
}

#[test]
fn a_max_caps_a_group_and_a_blocked_job_hides_no_other() {
    let lab = Lab::with_config(
        "--cpus 8 --gpus 1 --resource licence=2",
        "groups.a.max = { cpu = 3 }",
    );
    let capped = flood(&lab, "a/team", "");
    let on_gpu = flood(&lab, "b", "--gpus 1");
    let licensed = flood(&lab, "b", "--resource licence=1");
    assert_eq!(
        lab.job(capped)["reason"]["message"],
        "group `a` holds 3 of its max of 3 CPUs"
    );
    assert_eq!(
        [capped, on_gpu, licensed].map(|id| lab.job(id)["tasks"]["running"].clone()),
        [3, 1, 2]
    );
    assert_eq!(
        lab.group("b")["demand"],
        json!({ "cpu": 3, "gpu": 1, "licence": 2, "mem": 0 })
    );
    lab.ok("run --group b -- true");
}

#[test]
fn a_parked_job_is_no_demand_until_a_node_can_hold_it() {
    let lab = Lab::up("--cpus 2");
    let id = lab.submit("--group a --park --cpus 4 --label kind=big -- true");
    assert!(lab.job(id)["reason"]["code"] == "cannot_fit" && lab.group("a")["demand"]["cpu"] == 0);
    lab.ok("down");
    lab.ok("up --detach --cpus 4 --label kind=big");
    lab.ok(&format!("wait {id}"));
}
