use std::io::{BufRead, BufReader};

use serde_json::json;

use crate::harness::*;

#[test]
fn wait_for_all_lets_go_of_a_failure_once_it_is_reported_and_more_is_submitted() {
    let lab = Lab::up("");
    lab.ended(lab.submit("-- false"));
    lab.submit("-- true");
    // Nobody has been told of it yet, and asking again changes nothing.
    lab.fails("wait --all", &["job 1 failed"]);
    lab.fails("wait --all", &["job 1 failed"]);
    lab.submit("-- true");
    lab.ok("wait --all");

    lab.fails("run -- false", &[]);
    lab.fails(
        &format!("wait {}", lab.submit("-- false")),
        &["job 5 failed"],
    );
    lab.ok("down");
    lab.submit("-- true");
    lab.ok("wait --all");
    lab.submit("-- false");
    assert_eq!(
        text(&lab.output("wait --all").stderr),
        "weir: job 7 failed: exit code 1\n"
    );
}

#[test]
fn wait_succeeds_only_if_every_job_did() {
    let lab = Lab::up("");
    assert_eq!(
        (
            lab.submit("-- true"),
            lab.submit("--mem 1G --cpus 0.5 -- sh -c 'exit 3'")
        ),
        (1, 2)
    );
    lab.ok("wait 1");
    lab.fails("wait 1 2", &["job 2 failed", "exit code 3"]);
    lab.fails("wait --all", &["job 2 failed"]);
    let jobs = lab.json("jobs");
    assert_eq!(
        (&jobs[0]["state"], &jobs[0]["exit_code"]),
        (&json!("succeeded"), &json!(0))
    );
    assert_eq!(
        (&jobs[1]["state"], &jobs[1]["exit_code"]),
        (&json!("failed"), &json!(3))
    );
    assert_eq!(jobs[1]["resources"], json!({ "cpu": 0.5, "mem": 1 << 30 }));
    assert_eq!(jobs[1], lab.job(2));
    assert_eq!(lab.json("jobs --state failed"), json!([jobs[1]]));
}

#[test]
fn an_array_runs_each_index_once_and_prints_in_order() {
    let lab = Lab::up("--cpus 4");
    assert_eq!(
        lab.ok("run --array 7,1-3,10-20:5 -- sh -c 'echo $WEIR_TASK'"),
        "7\n1\n2\n3\n10\n15\n20\n"
    );
    assert_eq!(lab.ok("logs 1 --task 15"), "15\n");

    let expected: String = (1..=5000).map(|index| format!("{index}\n")).collect();
    assert!(lab.ok("run --array 1-5000 -- printenv WEIR_TASK") == expected);
    assert!(lab.ok("logs 2") == expected);
    assert_eq!(lab.json("job 2 --tasks").as_array().unwrap().len(), 5000);
}

#[test]
fn a_limit_caps_the_tasks_that_run_at_once_and_the_demand() {
    let lab = Lab::up("--cpus 8");
    let id = lab.submit(&format!("--group a --array 1-20%3 -- {UNTIL_GO}"));
    let job = lab.job(id);
    assert_eq!(
        (&job["tasks"]["running"], &job["reason"]["code"]),
        (&json!(3), &json!("at_once"))
    );
    assert_eq!(lab.group("a")["demand"]["cpu"], 3);
    lab.write("go", "");
    assert_eq!(lab.ended(id)["tasks"]["succeeded"], 20);
}

#[test]
fn each_line_is_one_argument_however_the_file_was_saved() {
    let lab = Lab::up("");
    let lines = ["a b", "$(touch owned); é", "-n"];
    let utf16: Vec<u8> = format!("\u{feff}{}", lines.join("\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let messy = format!("\u{feff}\r\n{}\r\n \r\n", lines.join("\r\n\r\n"));
    for contents in [
        lines.join("\n").into(),
        lines.join("\r").into(),
        messy.into(),
        utf16,
    ] {
        lab.write("list", contents);
        assert_eq!(
            lab.ok("run --each-line list -- printf '[%s]' {} end"),
            "[a b][end][$(touch owned); é][end][-n][end]"
        );
    }
    assert_eq!(
        lab.ok(
            "run --each-line list --array 3 -- sh -c 'echo $WEIR_TASK \"$WEIR_LINE\" \"$1\"' sh"
        ),
        "3 -n -n\n"
    );
    assert!(!lab.path("owned").exists());
    let after_header = r#"{ read -r header; "$WEIR" run --each-line - -- echo; } < headed"#;
    lab.write("headed", "name\nana\n");
    assert_eq!(
        text(
            &lab.program("sh")
                .args(["-c", after_header])
                .output()
                .unwrap()
                .stdout
        ),
        "ana\n"
    );
    lab.write("commands", "echo $((1 + 1))\necho three | tr a-z A-Z\n");
    assert_eq!(lab.ok("run --each-line commands"), "2\nTHREE\n");
}

#[test]
fn a_job_runs_after_those_that_it_names_and_never_if_one_fails() {
    let lab = Lab::up("--cpus 4");
    let first = lab.submit(&format!("-- {UNTIL_GO}"));
    let second = lab.submit(&format!("--after {first} -- false"));
    let third = lab.submit(&format!("--after {first},{second} -- touch ran"));
    let fourth = lab.submit(&format!("--after {third} -- touch ran"));
    assert_eq!(lab.job(second)["reason"]["code"], "dependency");
    lab.write("go", "");
    lab.fails(
        &format!("wait {third} {fourth}"),
        &[
            "after job 2, which failed",
            "after job 3, which was cancelled",
        ],
    );
    assert!(!lab.path("ran").exists());
    lab.fails(
        "submit --after 2 -- true",
        &["job 2 failed", "submit that job again"],
    );
    lab.ok("run --after 1 -- true");
}

#[test]
fn a_follower_misses_no_attempt_however_fast_they_come() {
    let lab = Lab::up("--cpus 8");
    let expected: String = (1..=40).map(|attempt| format!("{attempt}\n")).collect();
    let runs: Vec<_> = (0..8)
        .map(|_| lab.spawn("run --retries 39 -- sh -c 'echo $WEIR_ATTEMPT; false'"))
        .collect();
    runs.into_iter()
        .for_each(|run| assert_eq!(text(&run.wait_with_output().unwrap().stdout), expected));
}

#[test]
fn retries_stop_at_the_first_success_or_when_they_run_out() {
    let lab = Lab::up("");
    assert_eq!(
        lab.ok("run --retries 5 -- sh -c 'echo $WEIR_ATTEMPT; [ $WEIR_ATTEMPT = 3 ]'"),
        "1\n2\n3\n"
    );
    let output =
        lab.output("run --retries 1 --array 1-2 -- sh -c 'echo $WEIR_TASK.$WEIR_ATTEMPT; exit 4'");
    assert_eq!(
        (text(&output.stdout), output.status.code()),
        ("1.1\n1.2\n2.1\n2.2\n".into(), Some(4))
    );
    assert_eq!(lab.job(2)["tasks"]["failed"], 2);
}

#[test]
fn a_held_job_is_no_demand_and_starts_when_released() {
    let lab = Lab::up("--cpus 1");
    let id = lab.submit(&format!("--group a --array 1-3 -- {UNTIL_GO}"));
    lab.ok(&format!("hold {id}"));
    lab.write("go", "");
    eventually("the running task ends", || {
        lab.job(id)["state"] == "waiting"
    });
    assert_eq!(
        (
            &lab.job(id)["tasks"]["succeeded"],
            &lab.job(id)["reason"]["code"]
        ),
        (&json!(1), &json!("held"))
    );
    assert_eq!(lab.group("a")["demand"]["cpu"], 0);
    lab.ok(&format!("release {id}"));
    lab.ok(&format!("wait {id}"));
}

#[test]
fn a_huge_array_is_taken_and_cancelled_as_one_record() {
    let lab = Lab::up("--cpus 2");
    let id = lab.submit("--array 1-10000000 -- sleep 60");
    lab.ok(&format!("cancel {id}"));
    let job = lab.ended(id);
    assert_eq!(
        (&job["state"], &job["tasks"]["cancelled"]),
        (&json!("cancelled"), &json!(10_000_000))
    );
    assert_eq!(lab.json("nodes")[0]["held"]["cpu"], 0);
}

#[test]
fn logs_follow_a_job_from_before_it_starts_to_its_end() {
    let lab = Lab::up("");
    let id = lab.submit(
        "--hold -- sh -c 'echo first; while [ ! -e go ]; do sleep 0.02; done; echo second >&2'",
    );
    let mut follower = lab.spawn(&format!("logs -f {id}"));
    let mut lines = BufReader::new(follower.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    lab.ok(&format!("release {id}"));
    assert_eq!(lines.next().unwrap(), "first");
    assert_eq!(lab.ok(&format!("logs {id}")), "first\n");
    lab.write("go", "");
    assert_eq!(lines.collect::<Vec<_>>(), ["second"]);
    assert!(follower.wait().unwrap().success());
    assert_eq!(lab.ok(&format!("logs {id} --stderr")), "second\n");
}

#[test]
fn output_goes_to_the_files_that_a_pattern_names() {
    let lab = Lab::up("");
    lab.write("out-1-2.txt", "stale\n");
    lab.ok("run --array 1-2 --output out-%j-%t.txt -- sh -c 'echo $WEIR_TASK; echo err >&2'");
    assert_eq!(
        (lab.read("out-1-1.txt"), lab.read("out-1-2.txt")),
        ("1\nerr\n".into(), "2\nerr\n".into())
    );
    lab.ok("run --array 1-50 --output all.txt -- echo line");
    assert_eq!(lab.lines("all.txt").len(), 50);
    assert_eq!(lab.ok("run --output none -- echo unseen"), "");
    lab.fails("logs 1", &["out-%j-%t.txt"]);
}

#[test]
fn names_cannot_steer_the_terminal() {
    let lab = Lab::up("");
    lab.submit("--name '\x1b[2Jevil\nname' -- '\x1b[2Jprogram'");
    let waited = text(&lab.output("wait 1").stderr);
    for shown in [
        lab.ok("jobs"),
        lab.ok("job 1"),
        lab.ok("job 1 --tasks"),
        lab.ok("logs 1"),
        waited,
    ] {
        assert!(
            !shown.contains('\x1b') && shown.contains("\\u{1b}[2J"),
            "{shown}"
        );
    }
    assert_eq!(lab.job(1)["name"], "\x1b[2Jevil\nname");
}

#[test]
fn wait_draws_a_progress_bar_only_on_a_terminal() {
    let lab = Lab::up("--cpus 2");
    lab.submit(&format!("--array 1-4 -- {UNTIL_GO}"));
    let size = nix::pty::Winsize {
        ws_row: 24,
        ws_col: 80,
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut on_terminal = lab
        .command("wait 1")
        .env("TERM", "xterm")
        .stderr(terminal.slave)
        .spawn()
        .unwrap();
    let piped = lab.spawn("wait 1");
    let mut frames = BufReader::new(std::fs::File::from(terminal.master)).split(b'\r');
    assert!(frames.any(|frame| text(&frame.unwrap()).contains("0/4 tasks, 2 running")));
    lab.write("go", "");
    assert!(on_terminal.wait().unwrap().success());
    assert_eq!(text(&piped.wait_with_output().unwrap().stderr), "");
}

#[test]
fn a_long_list_gives_each_task_its_own_line_after_a_restart() {
    let lab = Lab::up("");
    lab.write(
        "list",
        (1..=300_000)
            .map(|line| format!("line {line}\n"))
            .collect::<String>(),
    );
    let id = lab.submit("--hold --each-line list --array 300000,1,6000-7000,150000 -- echo");
    lab.crash();
    lab.ok("up --detach");
    lab.ok(&format!("release {id}"));
    let lines = [300_000, 1].into_iter().chain(6000..=7000).chain([150_000]);
    assert!(
        lab.ok(&format!("logs -f {id}"))
            == lines
                .map(|line| format!("line {line}\n"))
                .collect::<String>()
    );
}
