//! What the agent asks of systemd, by way of its commands.

use std::fs;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::unistd::geteuid;

/// The drop-in is under /run, so that it lasts only until the next boot.
const LOGIND_DROP_IN: &str = "/run/systemd/logind.conf.d/50-weir.conf";
/// The drop-in's text, which tells an administrator who finds it why it is there.
const LOGIND_SETTINGS: &str = "\
# Written by Weir's agent. A user's tasks go on after a logout, and need their shared memory.
[Login]
RemoveIPC=no
";

/// This is the test of `sd_booted(3)`.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn is_shutting_down() -> bool {
    // The command fails in every state but `running`, so only its output counts.
    let state = || Command::new("systemctl").arg("is-system-running").output();
    is_running() && state().is_ok_and(|state| state.stdout.trim_ascii() == b"stopping")
}

/// The service or scope whose cgroup this is.
pub fn unit_name(cgroup: &Path) -> Option<&str> {
    let name = cgroup.file_name()?.to_str()?;
    // systemd puts an underscore before a name that could pass for a controller's file.
    let name = name.strip_prefix('_').unwrap_or(name);
    (name.ends_with(".service") || name.ends_with(".scope")).then_some(name)
}

fn output_of(command: &mut Command) -> io::Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        return Err(io::Error::other(
            String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

#[derive(Clone, Copy, PartialEq)]
pub enum ServiceManager {
    System,
    /// The service manager of this process's user.
    User,
}

impl ServiceManager {
    /// The service manager that has the unit with this cgroup, or `None` if that is another user's.
    pub fn of(unit: &Path) -> Option<Self> {
        let mut above = unit.ancestors().skip(1).filter_map(unit_name);
        match above.find(|name| name.starts_with("user@")) {
            None => Some(Self::System),
            Some(name) => (name == format!("user@{}.service", geteuid())).then_some(Self::User),
        }
    }

    fn command(self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--no-ask-password");
        if self == Self::User {
            command
                .arg("--user")
                .env("XDG_RUNTIME_DIR", format!("/run/user/{}", geteuid()));
        }
        command
    }

    pub fn property(self, unit: &str, name: &str) -> io::Result<String> {
        output_of(self.command("systemctl").args([
            "show",
            "--value",
            "--property",
            name,
            "--",
            unit,
        ]))
    }

    pub fn set_properties(self, unit: &str, settings: &[String]) -> io::Result<()> {
        output_of(
            self.command("systemctl")
                .args(["set-property", "--runtime", unit])
                .args(settings),
        )
        .map(drop)
    }

    /// A command that runs its further arguments in a new, delegated scope.
    pub fn scope_command(self, name: &str, agent_unit: &str, settings: &[String]) -> Command {
        let mut command = self.command("systemd-run");
        command.args([
            "--scope",
            "--quiet",
            "--collect",
            "--description=Weir's tasks",
            "--unit",
            name,
        ]);
        command.arg("--property=Delegate=yes");
        // At shutdown the order is reversed: the agent stops the tasks, then the scope goes, and
        // then their mounts.
        command
            .arg("--property=After=remote-fs.target")
            .arg(format!("--property=Before={agent_unit}"));
        command.args(
            settings
                .iter()
                .map(|setting| format!("--property={setting}")),
        );
        command
    }
}

/// Starts a process that does nothing, and ends when this one does. Returns its pid once it runs,
/// and so once any `wrapper` has done its work.
pub fn start_keeper(wrapper: Option<Command>) -> io::Result<i32> {
    let mut command = match wrapper {
        Some(mut wrapper) => {
            wrapper.arg("cat");
            wrapper
        }
        None => Command::new("cat"),
    };
    let mut keeper = command
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut input = keeper.stdin.take().expect("it is piped");
    let mut output = keeper.stdout.take().expect("it is piped");
    // The keeper echoes its input, which shows that it runs.
    let echoed = input
        .write_all(b"\n")
        .and_then(|()| output.read_exact(&mut [0]));
    if echoed.is_err() {
        return Err(io::Error::other(format!(
            "{command:?} ended with {}",
            keeper.wait()?
        )));
    }
    // The keeper ends when its input is closed, which is left to the end of this process.
    std::mem::forget(input);
    Ok(keeper.id() as i32)
}

/// By default, logind deletes a user's shared memory and semaphores when that user's last session
/// on the machine ends, whatever tasks still use them. This turns that off until the next boot.
pub fn keep_shared_memory_at_logout() -> io::Result<()> {
    let drop_in = Path::new(LOGIND_DROP_IN);
    if !is_running() || !geteuid().is_root() || drop_in.exists() {
        return Ok(());
    }
    fs::create_dir_all(drop_in.parent().expect("it is in a folder"))?;
    fs::write(drop_in, LOGIND_SETTINGS)?;
    // A logind that is not running reads the file when it starts.
    if ServiceManager::System.property("systemd-logind.service", "MainPID")? == "0" {
        return Ok(());
    }
    let reload = [
        "kill",
        "--kill-who=main",
        "--signal=SIGHUP",
        "systemd-logind.service",
    ];
    output_of(ServiceManager::System.command("systemctl").args(reload)).map(drop)
}
