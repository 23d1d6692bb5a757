//! The supervisor's two threads, of which one leads and the other stands by.
//!
//! The leader runs the supervisor's loop, and lets go of the supervisor only to start a task. If
//! that takes long, as on a hung mount, the other thread takes the lead, so limits and orders still
//! apply. Handing every start to another thread would be simpler, but costs two switches between
//! threads for each task.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;

use super::Supervisor;
use super::starter::Starter;

/// A sound start takes well under this, and nobody notices that an order has waited so long.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(50);

/// The thread that has this lock leads. The supervisor is taken out at the end, so that it can
/// clean up.
type Lead<'a> = MutexGuard<'a, Option<Supervisor>>;

struct Shared {
    supervisor: Mutex<Option<Supervisor>>,
    starter: Mutex<Starter>,
    /// The leader sets this timer anew for each start, and the other thread sleeps on it.
    alarm: TimerFd,
}

/// Ends the process when the supervisor is done, as the other thread may be stuck by then.
pub fn serve(supervisor: Supervisor, starter: Starter) -> io::Result<Infallible> {
    let shared = Arc::new(Shared {
        supervisor: Mutex::new(Some(supervisor)),
        starter: Mutex::new(starter),
        alarm: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
    });
    let for_second_thread = shared.clone();
    std::thread::Builder::new().spawn(move || for_second_thread.lead_or_stand_by(None))?;
    shared.lead_or_stand_by(shared.supervisor.try_lock().ok())
}

impl Shared {
    fn lead_or_stand_by<'a>(&'a self, mut lead: Option<Lead<'a>>) -> ! {
        loop {
            lead = match lead {
                Some(lead) => self.lead_through_one_start(lead),
                None => self.stand_by(),
            };
        }
    }

    /// Returns the lead if the alarm finds the leader in a start.
    fn stand_by(&self) -> Option<Lead<'_>> {
        self.alarm
            .wait()
            .expect("the timer is open, and no signal has a handler");
        self.supervisor.try_lock().ok()
    }

    /// Returns the lead, unless the other thread has taken it meanwhile.
    fn lead_through_one_start(&self, mut lead: Lead<'_>) -> Option<Lead<'_>> {
        let supervisor = lead
            .as_mut()
            .expect("only the leader takes it out, and then exits");
        let request = match supervisor.run_until_a_start() {
            Ok(Some(request)) => request,
            Ok(None) => exit(lead, 0),
            Err(cause) => {
                eprintln!("cannot supervise: {cause}");
                exit(lead, 1)
            }
        };
        drop(lead);
        let expiration = Expiration::OneShot(TAKE_OVER_AFTER.into());
        self.alarm
            .set(expiration, TimerSetTimeFlags::empty())
            .expect("the timer and the time are valid");
        let made_process = self
            .starter
            .lock()
            .expect("a panic ends the supervisor")
            .start(request);

        let lead = self.supervisor.try_lock().ok();
        if lead.is_none() || !made_process {
            // Whoever leads must look at the task now, so it is woken as if a child had ended.
            let _ = kill(Pid::this(), Signal::SIGCHLD);
        }
        lead
    }
}

fn exit(mut lead: Lead<'_>, code: i32) -> ! {
    // Dropping the supervisor removes its cgroup.
    *lead = None;
    std::process::exit(code)
}
