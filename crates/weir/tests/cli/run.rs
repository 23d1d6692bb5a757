use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn run_starts_a_private_cluster_and_says_so() {
    let lab = Lab::new();
    let first = lab.output("run -- echo hello");
    assert_eq!(text(&first.stdout), "hello\n");
    assert!(text(&first.stderr).contains("started a private cluster"));
    assert_eq!(text(&lab.output("run -- echo again").stderr), "");
}

#[test]
fn commands_that_race_to_start_a_cluster_share_one() {
    let lab = Lab::new();
    let racers: Vec<_> = (0..6).map(|_| lab.spawn("submit -- true")).collect();
    let mut ids: Vec<_> = racers
        .into_iter()
        .map(|racer| text(&racer.wait_with_output().unwrap().stdout))
        .collect();
    ids.sort();
    assert_eq!(ids.concat(), "1\n2\n3\n4\n5\n6\n");
}

#[test]
fn streams_and_exit_codes_are_the_commands_own() {
    let lab = Lab::up("");
    let output = lab.output("run -- sh -c 'echo out; echo err >&2; exit 7'");
    assert_eq!(
        (
            text(&output.stdout),
            text(&output.stderr),
            output.status.code()
        ),
        ("out\n".into(), "err\n".into(), Some(7))
    );
    assert_eq!(
        lab.output("run -- sh -c 'kill -9 $$'").status.code(),
        Some(137)
    );
    assert_eq!(
        lab.output("run -- sh -c 'kill -40 $$'").status.code(),
        Some(168)
    );
    assert_eq!(
        lab.output("run -- no-such-program").status.code(),
        Some(127)
    );
    assert_eq!(
        lab.output("run --time 0.1s -- sleep 60").status.code(),
        Some(124)
    );
}

#[test]
fn many_megabytes_of_any_bytes_pass_through_unchanged() {
    let lab = Lab::up("");
    let data: Vec<u8> = (0..20_000_000u32)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    lab.write("data", &data);
    let output = lab
        .command("run -- cat")
        .stdin(std::fs::File::open(lab.path("data")).unwrap())
        .output()
        .unwrap();
    assert!(output.status.success() && output.stdout == data);
    assert!(lab.output("logs 1").stdout == data);
}

#[test]
fn a_command_can_be_talked_to_line_by_line() {
    let lab = Lab::up("");
    let mut child = lab
        .command("run -- cat")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for word in ["one", "two", "three"] {
        writeln!(child.stdin.as_ref().unwrap(), "{word}").unwrap();
        assert_eq!(answers.next().unwrap().unwrap(), word);
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_task_gets_the_submitters_folder_environment_and_arguments() {
    let lab = Lab::up("");
    let odd = OsStr::from_bytes(b"caf\xe9 $(x) \"'\n");
    let script = r#"umask 027; "$WEIR" run -- sh -c 'printf "%s|%s|%s|%s" "$1" "$ODD" "$(pwd)" "$(umask)"' sh "$ODD""#;
    let output = lab
        .program("sh")
        .args(["-c", script])
        .env("ODD", odd)
        .output()
        .unwrap();
    let folder = lab.path("").canonicalize().unwrap();
    assert_eq!(
        output.stdout,
        [
            odd.as_bytes(),
            odd.as_bytes(),
            folder.as_os_str().as_bytes(),
            b"0027"
        ]
        .join(&b'|')
    );

    let node = lab.json("nodes")[0]["name"].as_str().unwrap().to_owned();
    let mut nested = lab.command(
        "run -- sh -c 'echo $WEIR_JOB $WEIR_TASK $WEIR_ATTEMPT $WEIR_NODE [$CUDA_VISIBLE_DEVICES]'",
    );
    let output = nested
        .env("WEIR_JOB", "99")
        .env("CUDA_VISIBLE_DEVICES", "3")
        .output()
        .unwrap();
    assert_eq!(text(&output.stdout), format!("2 0 1 {node} []\n"));
}

#[test]
fn ctrl_c_reaches_the_command_and_cancels_the_job() {
    let lab = Lab::up("");
    let mut child = lab.spawn("run --retries 3 -- sh -c 'echo $$ > pid; exec sleep 60'");
    let pid = lab.pid_in("pid");
    signal(child.id() as i32, Signal::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(!is_alive(pid));
    assert_eq!(lab.job(1)["state"], "cancelled");
}

#[test]
fn a_command_may_catch_ctrl_c_and_finish() {
    let lab = Lab::up("");
    let child = lab
        .spawn("run -- sh -c 'trap \"echo saved; exit 0\" INT; echo $$ > pid; while :; do sleep 0.05; done'");
    lab.pid_in("pid");
    signal(child.id() as i32, Signal::SIGINT);
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (text(&output.stdout), output.status.code()),
        ("saved\n".into(), Some(0))
    );
}

#[test]
fn ctrl_c_withdraws_a_job_that_has_not_started() {
    let lab = Lab::up("");
    let mut child = lab.spawn("run --hold -- touch ran");
    eventually("it is queued", || lab.output("job 1").status.success());
    signal(child.id() as i32, Signal::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(lab.job(1)["state"], "cancelled");
}

#[test]
fn a_job_does_not_outlive_its_run() {
    let lab = Lab::up("");
    let mut child = lab.spawn("run -- sh -c 'echo $$ > pid; echo ready; exec sleep 60'");
    child
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 6])
        .unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(lab.ended(1)["state"], "cancelled");
    assert!(!is_alive(lab.pid_in("pid")));
}

#[test]
fn a_slow_reader_holds_the_command_back_and_a_closed_pipe_ends_it() {
    let lab = Lab::up("");
    let mut child = lab.spawn("run -- yes");
    let stored =
        || std::fs::metadata(lab.path("home/node/logs/1/0.1")).map_or(0, |file| file.len());
    eventually("it has written its fill", || stored() > 8 << 20);
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!(stored() < 16 << 20);
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(141));
    assert_eq!(lab.ended(1)["state"], "cancelled");
}

#[test]
fn streams_that_go_to_one_place_keep_their_order() {
    let lab = Lab::up("");
    let script = r#""$WEIR" run --output /dev/stdout -- sh -c 'echo 1; echo 2 >&2; echo 3; echo 4 >&2' 2>&1"#;
    assert_eq!(
        text(
            &lab.program("sh")
                .args(["-c", script])
                .output()
                .unwrap()
                .stdout
        ),
        "1\n2\n3\n4\n"
    );
}

#[test]
fn a_task_that_has_had_input_is_not_run_again_without_it() {
    let lab = Lab::up("");
    let script = r#"seq 5 | "$WEIR" run --retries 1 -- sh -c 'wc -l; [ $WEIR_ATTEMPT = 2 ]'"#;
    let output = lab.program("sh").args(["-c", script]).output().unwrap();
    refused(&output, &["not run again", "input"]);
    assert_eq!(text(&output.stdout), "5\n");
}

#[test]
fn input_that_does_not_block_is_waited_for() {
    let lab = Lab::up("");
    let (reader, mut writer) = std::io::pipe().unwrap();
    nix::fcntl::fcntl(&reader, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK)).unwrap();
    let child = lab
        .command("run -- sh -c 'echo $$ > pid; wc -c'")
        .stdin(reader)
        .spawn()
        .unwrap();
    lab.pid_in("pid");
    writer.write_all(b"12345").unwrap();
    drop(writer);
    assert_eq!(text(&child.wait_with_output().unwrap().stdout), "5\n");
}

#[test]
fn a_signal_ends_run_although_nobody_reads_its_output() {
    let lab = Lab::up("");
    let mut child = lab.spawn("run -- yes");
    child
        .stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 2])
        .unwrap();
    signal(child.id() as i32, Signal::SIGTERM);
    assert_eq!(child.wait().unwrap().code(), Some(143));
}
