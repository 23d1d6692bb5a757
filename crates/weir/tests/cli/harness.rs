use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const WEIR: &str = env!("CARGO_BIN_EXE_weir");
/// A task that runs until the test makes the file `go`, or has itself gone.
pub const UNTIL_GO: &str = "sh -c 'while [ ! -e go ] && [ -d home ]; do sleep 0.02; done'";

/// A working folder, with a cluster's home inside it.
pub struct Lab {
    folder: TempDir,
}

impl Lab {
    pub fn new() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
        }
    }

    pub fn up(options: &str) -> Self {
        let lab = Self::new();
        lab.ok(&format!("up --detach {options}"));
        lab
    }

    pub fn with_config(options: &str, config: &str) -> Self {
        let lab = Self::new();
        lab.write("config.toml", config);
        lab.ok(&format!("up --detach --config config.toml {options}"));
        lab
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(String::from).collect()
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env("WEIR_HOME", self.path("home"))
            .env("WEIR", WEIR)
            .current_dir(self.folder.path());
        command.env_remove("CUDA_VISIBLE_DEVICES");
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// `line` is split as a shell would split it.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(WEIR);
        command.args(shlex::split(line).unwrap());
        command
    }

    pub fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        let output = self.output(line);
        assert!(
            output.status.success(),
            "weir {line}: {}: {}",
            output.status,
            text(&output.stderr)
        );
        text(&output.stdout)
    }

    /// Checks that the command fails without a panic, and with each of the words in its message.
    #[track_caller]
    pub fn fails(&self, line: &str, words: &[&str]) {
        refused(&self.output(line), words);
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn submit(&self, options: &str) -> u64 {
        self.ok(&format!("submit {options}"))
            .strip_suffix('\n')
            .unwrap()
            .parse()
            .unwrap()
    }

    #[track_caller]
    pub fn job(&self, id: u64) -> Value {
        self.json(&format!("job {id}"))
    }

    #[track_caller]
    pub fn ended(&self, id: u64) -> Value {
        eventually("the job ends", || !self.job(id)["ended_at"].is_null());
        self.job(id)
    }

    #[track_caller]
    pub fn group(&self, name: &str) -> Value {
        self.json("groups")
            .as_array()
            .unwrap()
            .iter()
            .find(|group| group["name"] == name)
            .unwrap()
            .clone()
    }

    /// The pid that a task writes to a file.
    #[track_caller]
    pub fn pid_in(&self, name: &str) -> i32 {
        eventually("the pid is written", || self.read(name).ends_with('\n'));
        self.read(name).trim().parse().unwrap()
    }

    pub fn crash(&self) {
        let pid = self.pid_in("home/weir.pid");
        signal(pid, Signal::SIGKILL);
        eventually("the cluster dies", || !is_alive(pid));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.output("cancel --all --now");
        self.output("down --cancel");
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

#[track_caller]
pub fn refused(output: &Output, words: &[&str]) {
    let message = text(&output.stderr);
    assert!(
        output.status.code().is_some_and(|code| code != 0) && !message.contains("panicked"),
        "{output:?}"
    );
    for word in words {
        assert!(message.contains(word), "no `{word}` in: {message}");
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill(Pid::from_raw(pid), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Says, past the test runner's capture, that a test cannot run here. CI allows no skips.
#[expect(
    clippy::explicit_write,
    reason = "the test runner captures `eprintln!`"
)]
pub fn skip(need: &str) {
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    assert!(
        std::env::var_os("WEIR_TEST_NO_SKIPS").is_none(),
        "{name} needs {need}"
    );
    writeln!(std::io::stderr(), "SKIPPED {name}: it needs {need}").unwrap();
}

pub fn is_root() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("root");
    }
    is_root
}

/// A file of other projects' data, which is kept beside the repository.
pub fn shared(name: &str) -> Option<PathBuf> {
    let path = repository().join("../shared").join(name);
    path.canonicalize()
        .inspect_err(|_| skip(&format!("shared/{name} beside the repository")))
        .ok()
}

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}
