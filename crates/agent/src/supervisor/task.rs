//! One running task: its processes, its streams and its deadlines.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use weir_api::agent::{CallId, Exit, FromAgent, Launch, Outcome, TaskSpec};
use weir_api::units::Micros;
use weir_api::{Output, TerminalSize, Usage};

use super::capture::Capture;
use super::feed::Feed;
use super::launcher::{Fault, Launcher};
use super::limits::Enclosure;
use super::spawn::{Spawner, queue_signal, reap};
use crate::lease::Lease;
use crate::process_tree::{descendants, signal_descendants};

/// A task that runs this long is no longer treated as one of a quick succession.
const SLOW_AFTER: Duration = Duration::from_millis(50);
/// A process may fork between the scan and the kill, so the kill is repeated until none is left.
const KILL_EVERY: Duration = Duration::from_millis(50);
/// Time for what a task leaves behind to end by itself, as `tee` or `gzip` at the end of a pipe will.
const LINGER: Duration = Duration::from_secs(2);
const MAX_WATCHERS: usize = 64;
const LOOK_EVERY: Duration = Duration::from_secs(2);
const EXIT_NODE_FAULT: i32 = 74;

pub struct Task {
    pub launch: Launch,
    /// By the clock that users read, and by one that is never set.
    started: (Micros, Instant),
    pid: Pid,
    grace: Micros,
    enclosure: Rc<Enclosure>,
    /// Set if it may run again, and so must not outlive the node's lease.
    lease: Option<Rc<Lease>>,
    capture: Option<Capture>,
    feed: Option<Feed>,
    /// Calls that wait for output past an offset.
    watchers: Vec<(CallId, u64)>,
    is_slow: bool,
    /// When its memory and the lease are next looked at.
    look_at: Instant,
    limit_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// When what the task left behind is told to stop.
    sweep_at: Option<Instant>,
    stopped: bool,
    /// How its first process ended, and what Weir has to say in place of that.
    outcome: Option<Outcome>,
    verdict: Option<Outcome>,
    usage: Usage,
    gone: bool,
}

impl Task {
    pub fn start(
        launcher: &mut Launcher,
        spec: &TaskSpec,
        started: Micros,
        spawner: &mut Spawner,
        enclosure: Rc<Enclosure>,
        lease: Option<Rc<Lease>>,
    ) -> Result<Self, Fault> {
        let (program, now) = (launcher.program.clone(), Instant::now());
        // The manager may have given it to another node by now, and each step on a user's path may hang for long.
        let check_lease = || match lease.as_ref().map(|lease| lease.left()) {
            Some((0, _)) => Err(Fault { code: None, cause: "its lease has run out".into() }),
            _ => Ok(()),
        };
        // Pipes too, or the task could not open them again as /dev/stdout.
        let open = || {
            launcher.enter_folder()?;
            check_lease()?;
            let (capture, file) = match &program.output {
                Output::Kept => (
                    Some(Capture::new(
                        launcher.log_path(spec),
                        program.attached,
                        program.terminal,
                        launcher.max_output,
                    )?),
                    None,
                ),
                Output::File(pattern) => (None, Some(launcher.open_output(pattern, spec)?)),
                Output::None => (None, None),
            };
            // A task that has been given input is not run again, so a later attempt has none to miss.
            let (feed, stdin) = match capture.as_ref().and_then(Capture::terminal) {
                Some(terminal) => (Some(Feed::new(terminal.try_clone()?, true)), None),
                None => (program.attached && spec.attempt == 1).then(Feed::pipe).transpose()?.unzip(),
            };
            Ok::<_, Fault>((capture, file, feed, stdin))
        };
        let (capture, file, feed, stdin) = launcher.identity()?.act(open)??;
        let [stdout, stderr] = match &capture {
            Some(capture) if program.one_stream => [Some(capture.task_ends()[0]); 2],
            Some(capture) => capture.task_ends().map(Some),
            None => [file.as_ref().map(AsFd::as_fd); 2],
        };
        let stdin = if program.terminal.is_some() { stdout } else { stdin.as_ref().map(AsFd::as_fd) };
        let pid = launcher.spawn(spec, [stdin, stdout, stderr], spawner, &enclosure, check_lease)?;
        let limit = spec.own.as_ref().map_or(program.time_limit, |own| own.time_limit);
        Ok(Self {
            launch: spec.launch,
            started: (started, now),
            pid,
            grace: program.grace,
            enclosure,
            lease,
            capture,
            feed,
            watchers: Vec::new(),
            is_slow: false,
            look_at: now + SLOW_AFTER,
            limit_at: limit.map(|limit| now + Duration::from_micros(limit)),
            kill_at: None,
            sweep_at: None,
            stopped: false,
            outcome: None,
            verdict: None,
            usage: Usage::default(),
            gone: false,
        })
    }

    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// Every one of its processes has ended.
    pub fn is_gone(&self) -> bool {
        self.gone
    }

    pub fn deadline(&self) -> Option<Instant> {
        [Some(self.look_at), self.limit_at, self.sweep_at, self.kill_at].into_iter().flatten().min()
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
        if self.look_at <= now {
            self.look(now);
        }
        if self.limit_at.take_if(|at| *at <= now).is_some() {
            self.end_as(Outcome::TimedOut, self.grace);
        }
        if self.sweep_at.take_if(|at| *at <= now).is_some() {
            signal_descendants(Signal::SIGTERM);
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            self.enclosure.kill();
            signal_descendants(Signal::SIGKILL);
            self.kill_at = Some(now + KILL_EVERY);
        }
        if pipes_ready {
            self.capture.as_mut().map(Capture::read);
            answers.extend(self.feed.as_mut().and_then(Feed::write).map(FromAgent::done));
        }
        self.store_output(answers);
    }

    /// Often at first, so that a short task's memory is seen too.
    fn look(&mut self, now: Instant) {
        self.is_slow = true;
        self.look_at = now + ((now - self.started.1) / 2).min(LOOK_EVERY);
        self.usage.peak_memory = self.usage.peak_memory.max(self.enclosure.memory_in_use());
        // What is left of it could otherwise pass off part of its work for all.
        if self.enclosure.ran_out_of_memory() {
            self.end_as(Outcome::OutOfMemory, 0);
        }
        match self.lease.as_ref().map(|lease| lease.left()) {
            Some((0, to_kill)) => {
                self.lease = None;
                self.end_as(Outcome::CutOff, to_kill);
            }
            Some((left, _)) => self.look_at = self.look_at.min(now + Duration::from_micros(left)),
            None => {}
        }
    }

    /// Stops it for a cause of the node's own. If it has finished its work already, that stands.
    fn end_as(&mut self, verdict: Outcome, grace: Micros) {
        let stopped = self.stopped;
        if self.outcome.is_none() || matches!(verdict, Outcome::OutOfMemory | Outcome::Fault { .. }) {
            self.verdict.get_or_insert(verdict);
        }
        self.stop(Signal::SIGTERM, Some(grace));
        self.stopped = stopped;
    }

    pub fn fail(&mut self, cause: String) {
        self.end_as(Outcome::Fault { code: EXIT_NODE_FAULT, cause }, self.grace);
    }

    pub fn resize(&self, size: TerminalSize) {
        self.capture.iter().for_each(|capture| capture.resize(size));
    }

    pub fn signal(&self, number: i32, first_only: bool) {
        let Ok(signal) = Signal::try_from(number) else { return };
        match first_only {
            true if self.outcome.is_none() => queue_signal(self.pid, signal),
            true => {}
            // It may have ended since.
            false => descendants().into_iter().for_each(|pid| _ = kill(pid, signal)),
        }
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
            match reap() {
                Ok(Some(reaped)) => {
                    self.usage.add(Usage {
                        cpu_seconds: reaped.cpu.as_secs_f64(),
                        peak_memory: reaped.peak_memory,
                        output_cut: false,
                    });
                    if reaped.pid == self.pid {
                        self.outcome.get_or_insert(reaped.outcome);
                    }
                }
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
        self.capture.iter_mut().for_each(|capture| capture.note_read(offset));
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
        if self.verdict.is_none() {
            self.fail(format!(
                "its output cannot be kept: {cause}; free some space on the node, or use --output"
            ));
        }
    }

    pub fn finish(mut self, answers: &mut Vec<FromAgent>) -> Exit {
        let ended = self.started.0 + self.started.1.elapsed().as_micros() as Micros;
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
        let may_have_run_out =
            self.is_slow || self.outcome != Some(Outcome::Exited(0)) || self.enclosure.memory_limit() > 0;
        let ran_out = may_have_run_out && self.enclosure.ran_out_of_memory();
        let outcome = self
            .verdict
            .or(ran_out.then_some(Outcome::OutOfMemory))
            .or(self.outcome)
            .unwrap_or(Outcome::Lost);
        let at_limit = if outcome == Outcome::OutOfMemory { self.enclosure.memory_limit() } else { 0 };
        let output_cut = self.capture.as_ref().is_some_and(|capture| capture.is_cut);
        self.usage.add(Usage { cpu_seconds: 0.0, peak_memory: at_limit, output_cut });
        // A process's own figure counts libraries that others have paid for.
        if let limit @ 1.. = self.enclosure.memory_limit() {
            self.usage.peak_memory = self.usage.peak_memory.min(limit);
        }
        let (started, output) = (self.started.0, self.capture.and_then(Capture::into_kept));
        Exit {
            launch: self.launch,
            started,
            ended,
            outcome,
            stopped: self.stopped,
            unfit_node: false,
            output,
            usage: self.usage,
        }
    }
}
