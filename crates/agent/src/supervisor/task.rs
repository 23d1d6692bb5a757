//! One running task: its processes, its streams and its deadlines.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use weir_api::Output;
use weir_api::agent::{CallId, Exit, FromAgent, Launch, Outcome, TaskSpec};
use weir_api::units::{Micros, now};

use super::capture::Capture;
use super::feed::Feed;
use super::launcher::{Fault, Launcher};
use crate::process_tree::signal_descendants;

/// A task that runs this long is no longer treated as one of a quick succession.
const SLOW_AFTER: Duration = Duration::from_millis(50);
/// A process may fork between the scan and the kill, so the kill is repeated until none is left.
const KILL_EVERY: Duration = Duration::from_millis(50);
/// Time for what a task leaves behind to end by itself, as `tee` or `gzip` at the end of a pipe will.
const LINGER: Duration = Duration::from_secs(2);
const MAX_WATCHERS: usize = 64;
const EXIT_CANNOT_WRITE: i32 = 74;

pub struct Task {
    pub launch: Launch,
    started: Micros,
    pid: Pid,
    grace: Micros,
    capture: Option<Capture>,
    feed: Option<Feed>,
    /// Calls that wait for output past an offset.
    watchers: Vec<(CallId, u64)>,
    slow_at: Option<Instant>,
    limit_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// When what the task left behind is told to stop.
    sweep_at: Option<Instant>,
    timed_out: bool,
    stopped: bool,
    outcome: Option<Outcome>,
    gone: bool,
}

impl Task {
    pub fn start(launcher: &mut Launcher, spec: &TaskSpec, started: Micros) -> Result<Self, Exit> {
        Self::spawn(launcher, spec, started).map_err(|Fault { code, cause }| {
            let outcome = Outcome::Fault { code, cause };
            Exit { launch: spec.launch, started, ended: now(), outcome, stopped: false, output: None }
        })
    }

    fn spawn(launcher: &mut Launcher, spec: &TaskSpec, started: Micros) -> Result<Self, Fault> {
        let program = launcher.program.clone();
        launcher.enter_folder()?;
        let (capture, file) = match &program.output {
            Output::Kept => (Some(Capture::new(launcher.log_path(spec), program.attached)?), None),
            Output::File(pattern) => (None, Some(launcher.open_output(pattern, spec)?)),
            Output::None => (None, None),
        };
        // A task that has been given input is not run again, so a later attempt has none to miss.
        let (feed, stdin) = (program.attached && spec.attempt == 1).then(Feed::new).transpose()?.unzip();
        let [stdout, stderr] = match &capture {
            Some(capture) if program.one_stream => [Some(capture.task_ends()[0]); 2],
            Some(capture) => capture.task_ends().map(Some),
            None => [file.as_ref().map(AsFd::as_fd); 2],
        };
        let pid = launcher.spawn(spec, [stdin.as_ref().map(AsFd::as_fd), stdout, stderr])?;
        let now = Instant::now();
        Ok(Self {
            launch: spec.launch,
            started,
            pid,
            grace: program.grace,
            capture,
            feed,
            watchers: Vec::new(),
            slow_at: Some(now + SLOW_AFTER),
            limit_at: spec
                .own
                .as_ref()
                .map_or(program.time_limit, |own| own.time_limit)
                .map(|limit| now + Duration::from_micros(limit)),
            kill_at: None,
            sweep_at: None,
            timed_out: false,
            stopped: false,
            outcome: None,
            gone: false,
        })
    }

    pub fn is_slow(&self) -> bool {
        self.slow_at.is_none()
    }

    /// Every one of its processes has ended.
    pub fn is_gone(&self) -> bool {
        self.gone
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.slow_at, self.limit_at, self.sweep_at, self.kill_at].into_iter().flatten().min()
    }

    pub fn pipes(&self) -> impl Iterator<Item = PollFd<'_>> {
        let output =
            self.capture.iter().flat_map(Capture::wanted).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        output.chain(self.feed.as_ref().and_then(Feed::wanted).map(|fd| PollFd::new(fd, PollFlags::POLLOUT)))
    }

    /// Does whatever is due.
    pub fn attend(&mut self, pipes_ready: bool, child_ended: bool, answers: &mut Vec<FromAgent>) {
        if child_ended {
            self.reap();
        }
        if self.gone {
            return;
        }
        let now = Instant::now();
        self.slow_at.take_if(|at| *at <= now);
        if self.limit_at.take_if(|at| *at <= now).is_some() {
            self.timed_out = true;
            self.stop(Signal::SIGTERM, Some(self.grace));
        }
        if self.sweep_at.take_if(|at| *at <= now).is_some() {
            signal_descendants(Signal::SIGTERM);
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            signal_descendants(Signal::SIGKILL);
            self.kill_at = Some(now + KILL_EVERY);
        }
        if pipes_ready {
            self.capture.as_mut().map(Capture::read);
            answers.extend(self.feed.as_mut().and_then(Feed::write).map(FromAgent::done));
        }
        self.store_output(answers);
    }

    pub fn stop(&mut self, signal: Signal, grace: Option<Micros>) {
        self.stopped |= self.outcome.is_none();
        // An order is repeated after a restart, and a second SIGTERM could cut a checkpoint short.
        if signal != Signal::SIGTERM || self.kill_at.is_none() {
            signal_descendants(signal);
        }
        if let Some(grace) = grace {
            self.limit_at = None;
            let at = Instant::now() + Duration::from_micros(grace);
            self.kill_at = Some(self.kill_at.map_or(at, |earlier| earlier.min(at)));
        }
    }

    fn reap(&mut self) {
        loop {
            match wait_for_any() {
                Ok(Some((pid, outcome))) if pid == self.pid => {
                    self.outcome.get_or_insert(outcome);
                }
                Ok(Some(_)) => {}
                // What the task leaves behind goes with it, as its room is about to be someone else's.
                Ok(None) if self.outcome.is_some() && self.kill_at.is_none() => {
                    let (now, grace) = (Instant::now(), Duration::from_micros(self.grace));
                    (self.sweep_at, self.kill_at) = (Some(now + LINGER.min(grace / 2)), Some(now + grace));
                    return self.limit_at = None;
                }
                Ok(None) => return,
                Err(_) => return self.gone = true,
            }
        }
    }

    pub fn flush(&mut self, call: CallId, offset: u64, wait: bool, answers: &mut Vec<FromAgent>) {
        if let Some(read_to) = self.capture.as_mut().and_then(|capture| capture.read_to.as_mut()) {
            *read_to = offset.max(*read_to);
        }
        if self.watchers.len() == MAX_WATCHERS {
            answers.push(FromAgent::done(self.watchers.remove(0).0));
        }
        self.watchers.push((call, offset));
        self.store_output(answers);
        answers.extend(self.watchers.pop_if(|last| !wait && last.0 == call).map(|_| FromAgent::done(call)));
    }

    pub fn input(
        &mut self,
        call: CallId,
        offset: u64,
        bytes: Bytes,
        end: bool,
        answers: &mut Vec<FromAgent>,
    ) {
        let Some(feed) = &mut self.feed else { return answers.push(FromAgent::done(call)) };
        feed.accept(offset, bytes, end);
        answers.extend([feed.call.replace(call), feed.write()].into_iter().flatten().map(FromAgent::done));
    }

    /// Calls belong to a connection, and end with it.
    pub fn forget_calls(&mut self) {
        self.watchers.clear();
        self.feed.iter_mut().for_each(|feed| feed.call = None);
    }

    fn store_output(&mut self, answers: &mut Vec<FromAgent>) {
        let force = self.is_slow() || !self.watchers.is_empty();
        let Some(capture) = &mut self.capture else { return };
        let (stored, written) = (capture.store(force), capture.written);
        answers.extend(
            self.watchers.extract_if(.., |&mut (_, offset)| offset < written).map(|w| FromAgent::done(w.0)),
        );
        if let Err(cause) = stored {
            self.fail_to_write(&cause);
        }
    }

    /// A task whose output is being lost must not pass for one that succeeded.
    fn fail_to_write(&mut self, cause: &io::Error) {
        if !matches!(self.outcome, Some(Outcome::Fault { .. })) {
            let cause =
                format!("its output cannot be kept: {cause}; free some space on the node, or use --output");
            self.outcome = Some(Outcome::Fault { code: EXIT_CANNOT_WRITE, cause });
            self.stop(Signal::SIGTERM, Some(self.grace));
        }
    }

    pub fn finish(mut self, answers: &mut Vec<FromAgent>) -> Exit {
        let ended = now();
        let calls =
            self.watchers.drain(..).map(|(call, _)| call).chain(self.feed.take().and_then(|feed| feed.call));
        let calls: Vec<_> = calls.collect();
        while self.capture.as_mut().is_some_and(Capture::read) {
            self.store_output(answers);
        }
        if let Some(Err(cause)) = self.capture.as_mut().map(|capture| capture.store(false)) {
            self.fail_to_write(&cause);
        }
        answers.extend(calls.into_iter().map(FromAgent::done));
        let outcome = match self.outcome.unwrap_or(Outcome::Lost) {
            Outcome::Exited(_) | Outcome::Signalled(_) if self.timed_out => Outcome::TimedOut,
            outcome => outcome,
        };
        let output = self.capture.and_then(Capture::into_kept);
        Exit { launch: self.launch, started: self.started, ended, outcome, stopped: self.stopped, output }
    }
}

/// The next child that has ended, if any has. An error means that there are no children.
fn wait_for_any() -> Result<Option<(Pid, Outcome)>, rustix::io::Errno> {
    // nix fails on a death by a real-time signal, after the child has been reaped.
    let Some((pid, status)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG)? else {
        return Ok(None);
    };
    let outcome =
        status.exit_status().map(Outcome::Exited).or(status.terminating_signal().map(Outcome::Signalled));
    Ok(Some((Pid::from_raw(pid.as_raw_pid()), outcome.unwrap_or(Outcome::Lost))))
}
