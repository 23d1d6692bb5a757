//! Waits for a script or for a step's tasks, and ends as they did.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::fault::Fault;

pub enum Event {
    /// The supervisor has sent SIGTERM to every process of the task.
    Stopping,
    /// A child has ended while others still run.
    OneEnded(ExitStatus),
}

/// Catches the signals that would end us before our children. They go to those as well, so ours need no passing on.
pub struct Watch(SignalsInfo<WithRawSiginfo>);

impl Watch {
    pub fn new() -> Result<Self, Fault> {
        let caught = Signal::iterator()
            .map(|signal| signal as i32)
            .filter(|number| !signal_hook::consts::FORBIDDEN.contains(number));
        SignalsInfo::new(caught)
            .map(Self)
            .map_err(|cause| Fault::error(format!("cannot catch signals: {cause}")))
    }

    /// Waits for them all. A signal that was for us alone is meant for them, as is one that `react` gives.
    pub fn wait(
        &mut self,
        children: &mut [Child],
        mut react: impl FnMut(Event) -> Option<Signal>,
    ) -> Vec<ExitStatus> {
        let mut statuses = vec![None; children.len()];
        while statuses.contains(&None) {
            let mut signals = Vec::new();
            for info in self.0.wait() {
                if info.si_code == libc::SI_QUEUE {
                    signals.extend(Signal::try_from(info.si_signo));
                } else if info.si_signo == libc::SIGTERM {
                    signals.extend(react(Event::Stopping));
                }
            }
            let mut ended = Vec::new();
            for (child, status) in children
                .iter_mut()
                .zip(&mut statuses)
                .filter(|(_, status)| status.is_none())
            {
                *status = child.try_wait().ok().flatten();
                ended.extend(*status);
            }
            if statuses.contains(&None) {
                signals.extend(
                    ended
                        .into_iter()
                        .filter_map(|status| react(Event::OneEnded(status))),
                );
            }
            for (child, _) in children
                .iter()
                .zip(&statuses)
                .filter(|(_, status)| status.is_none())
            {
                for &signal in &signals {
                    // It may have ended since.
                    let _ = kill(Pid::from_raw(child.id() as i32), signal);
                }
            }
        }
        if self
            .0
            .pending()
            .any(|info| info.si_signo == libc::SIGTERM && info.si_code != libc::SI_QUEUE)
        {
            react(Event::Stopping);
        }
        statuses.into_iter().flatten().collect()
    }
}

/// As a shell would give it.
pub fn code_of(status: ExitStatus) -> u8 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8
}

/// Ends as a child did, so that the job's record is the child's.
pub fn end_like(status: ExitStatus) -> u8 {
    if let Some(signal) = status.signal() {
        // The child's core is the one to keep.
        let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    code_of(status)
}
