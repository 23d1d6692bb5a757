//! One task: its processes, its streams and its deadlines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use weir_protocol::agent::{CallId, Exit, FromAgent, Launch, Outcome, TaskSpec};
use weir_protocol::output::MAX_FRAME_BYTES;
use weir_protocol::units::Micros;
use weir_protocol::{TerminalSize, Usage};

use super::capture::Capture;
use super::feed::Feed;
use super::launcher::Launched;
use super::spawn::{queue_signal, reap};
use super::start::{CANNOT_RUN, Failure, Start};
use crate::lease::Lease;
use crate::link::Unkept;
use crate::process_tree::{descendants, signal_descendants};

/// A task that runs this long is no longer treated as one of a quick succession.
const SLOW_AFTER: Duration = Duration::from_millis(50);
/// A process may fork between the scan and the kill, so the kill is repeated until none is left.
const KILL_EVERY: Duration = Duration::from_millis(50);
/// Time for what a task leaves behind to end by itself, as `tee` or `gzip` at the end of a pipe
/// will.
const LINGER: Duration = Duration::from_secs(2);
/// A start is given up after this long. An NFS server that has restarted opens no file for 90 s,
/// which is no fault.
const START_LIMIT: Duration = Duration::from_secs(120);
/// A sound start takes milliseconds. One that is pending after this long is taken to hang, so if
/// the task is then stopped it gets no grace period, and if it meets its time limit the node is
/// blamed.
const HANGS_AFTER: Duration = Duration::from_secs(1);
/// A process in uninterruptible sleep outlives SIGKILL, though it never runs its program again. A
/// task that holds little is taken to have ended once all its processes have been like that for
/// this long.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(3);
/// The same for a task with GPUs or much memory, which can take long to free. It is Slurm's
/// `UnkillableStepTimeout`.
const LARGE_UNKILLABLE_AFTER: Duration = Duration::from_secs(60);
/// The next task can do without less memory than this.
const MUCH_MEMORY: u64 = 1 << 30;
/// Time for one of our wrappers to write to the job's own output that it ran out of memory.
const WRAPPER_GRACE: Micros = 1_000_000;
const MAX_WATCHERS: usize = 64;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// `EX_IOERR`, and the code that `timeout` gives.
const EXIT_NODE_FAULT: i32 = 74;
const EXIT_TIMED_OUT: i32 = 124;

pub struct Task {
    pub launch: Launch,
    /// By the clock that users read, and by one that is never set.
    started_at: Micros,
    started: Instant,
    start: Start,
    /// Until its program has begun, it may yet go to another node. So it takes no input and stores
    /// no output.
    has_begun: bool,
    /// When its process is killed, if its start is still pending.
    give_up_at: Option<Instant>,
    /// Its process was killed before it became the program.
    was_given_up: bool,
    /// Why its start was given up, unless that was only because the task was stopped.
    hang: Option<Failure>,
    grace: Micros,
    has_gpus: bool,
    /// Set if it may run again, and so must not outlive the node's lease.
    lease: Option<Arc<Lease>>,
    capture: Option<Capture>,
    /// Its output is left in the pipes until it ends or proves slow, which saves waking up for a
    /// line.
    expects_little_output: bool,
    feed: Option<Feed>,
    /// Calls that wait for output past an offset.
    watchers: Vec<(CallId, u64)>,
    is_slow: bool,
    /// When its memory and the lease are next looked at.
    look_at: Instant,
    limit_at: Option<Instant>,
    kill_at: Option<Instant>,
    first_killed: Option<Instant>,
    /// When what the task left behind is told to stop.
    sweep_at: Option<Instant>,
    stopped: bool,
    /// How its first process ended, and what Weir has to say in place of that.
    outcome: Option<Outcome>,
    verdict: Option<Outcome>,
    usage: Usage,
    gone: bool,
    is_abandoned: bool,
}

/// What a task has for the agent. The output goes first, as an answer may say that it can be read.
#[derive(Default)]
pub struct Outbox {
    pub unkept: Vec<Unkept>,
    pub reports: Vec<FromAgent>,
}

impl Task {
    pub fn new(
        spec: &TaskSpec,
        started_at: Micros,
        launched: Launched,
        has_gpus: bool,
        lease: Option<Arc<Lease>>,
    ) -> Self {
        let Launched {
            start,
            capture,
            feed,
            expects_little_output,
        } = launched;
        let program = &start.context.program;
        let limit = spec
            .own
            .as_ref()
            .map_or(program.run.time_limit_micros(), |own| own.time_limit);
        let now = Instant::now();
        Self {
            launch: spec.launch,
            started_at,
            started: now,
            grace: program.grace,
            start,
            has_begun: false,
            give_up_at: Some(now + START_LIMIT),
            was_given_up: false,
            hang: None,
            has_gpus,
            lease,
            capture,
            expects_little_output,
            feed,
            watchers: Vec::new(),
            is_slow: false,
            look_at: now + SLOW_AFTER,
            limit_at: limit.map(|limit| now + Duration::from_micros(limit)),
            kill_at: None,
            first_killed: None,
            sweep_at: None,
            stopped: false,
            outcome: None,
            verdict: None,
            usage: Usage::default(),
            gone: false,
            is_abandoned: false,
        }
    }

    pub fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// Its process has been made, and it is not one of a quick succession.
    pub fn has_settled(&self) -> bool {
        self.is_slow && self.start.completion.get().is_some()
    }

    /// Every one of its processes has ended, or it has been abandoned.
    pub fn is_gone(&self) -> bool {
        self.gone
    }

    /// It has left a process that cannot be killed, or a look-up that does not return.
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    pub fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            Some(self.look_at),
            self.limit_at,
            self.sweep_at,
            self.kill_at,
            self.give_up_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn pipes(&self) -> impl Iterator<Item = PollFd<'_>> {
        let reads_output_now = self.is_slow || !self.expects_little_output;
        let capture = self
            .capture
            .iter()
            .filter(move |_| reads_output_now)
            .filter(|capture| self.has_begun || capture.unwritten_bytes() < MAX_FRAME_BYTES);
        let readers = capture.flat_map(Capture::wanted).chain(self.start.pipe());
        let writer = self
            .feed
            .as_ref()
            .filter(|_| self.has_begun)
            .and_then(Feed::wanted);
        let readable = readers.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        readable.chain(writer.map(|fd| PollFd::new(fd, PollFlags::POLLOUT)))
    }

    /// Does whatever is due.
    pub fn attend(&mut self, pipes_ready: bool, child_ended: bool, outbox: &mut Outbox) {
        if child_ended {
            self.reap();
        }
        if self.gone {
            return;
        }
        let now = Instant::now();
        if pipes_ready {
            self.start.read_pipe();
        }
        let had_begun = self.has_begun;
        if !had_begun {
            self.watch_start(now);
        }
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
            self.kill(now);
        }
        if pipes_ready {
            self.capture.as_mut().map(Capture::read);
        }
        if self.has_begun && (pipes_ready || !had_begun) {
            outbox.reports.extend(
                self.feed
                    .as_mut()
                    .and_then(Feed::write)
                    .map(FromAgent::done),
            );
        }
        self.store_output(outbox);
    }

    /// Notes whether the program has begun, and gives the start up if it has taken too long.
    fn watch_start(&mut self, now: Instant) {
        if self.was_given_up {
            return;
        }
        if !self.start.is_pending() {
            self.has_begun = self.start.has_succeeded();
            self.give_up_at = None;
            return;
        }
        let waited = now - self.started;
        let is_out_of_time = waited >= HANGS_AFTER && self.limit_at.is_some_and(|at| at <= now);
        if !is_out_of_time && self.give_up_at.is_none_or(|at| now < at) {
            return;
        }
        if !self.stopped && self.verdict.is_none() {
            let code = if is_out_of_time {
                EXIT_TIMED_OUT
            } else {
                CANNOT_RUN
            };
            self.hang = Some(Failure::UnfitNode {
                code,
                cause: self.start.explain_hang(waited),
            });
        }
        self.start.progress.cancel();
        self.was_given_up = true;
        self.give_up_at = None;
        self.limit_at = None;
        self.kill_at = Some(now);
    }

    fn kill(&mut self, now: Instant) {
        self.start.enclosure.kill();
        signal_descendants(Signal::SIGKILL);
        self.kill_at = Some(now + KILL_EVERY);
        let waited = now - *self.first_killed.get_or_insert(now);
        self.is_abandoned = if self.was_given_up || self.start.is_pending() {
            waited >= HANGS_AFTER
        } else if waited < UNKILLABLE_AFTER {
            false
        } else if waited >= LARGE_UNKILLABLE_AFTER {
            true
        } else {
            !self.has_gpus
                && self.start.enclosure.memory_in_use() < MUCH_MEMORY
                && descendants().into_iter().all(is_stuck)
        };
        if self.is_abandoned {
            eprintln!(
                "job {}: a task does not end, as something hangs",
                self.start.context.program.job
            );
            self.outcome
                .get_or_insert(Outcome::Signalled(Signal::SIGKILL as i32));
            self.gone = true;
        }
    }

    /// Often at first, so that a short task's memory is seen too.
    fn look(&mut self, now: Instant) {
        self.is_slow = true;
        self.look_at = now + ((now - self.started) / 2).min(LOOK_EVERY);
        self.usage.peak_memory = self
            .usage
            .peak_memory
            .max(self.start.enclosure.memory_in_use());
        // What is left of it could otherwise pass off part of its work for all.
        if self.start.enclosure.ran_out_of_memory() {
            self.end_as(
                Outcome::OutOfMemory,
                if self.start.wrapper.is_some() {
                    WRAPPER_GRACE
                } else {
                    0
                },
            );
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
        // `stopped` tells the manager that its own order ended the task, and this is not one.
        let stopped = self.stopped;
        if self.outcome.is_none() || matches!(verdict, Outcome::OutOfMemory | Outcome::Fault { .. })
        {
            self.verdict.get_or_insert(verdict);
        }
        self.stop(Signal::SIGTERM, Some(grace));
        self.stopped = stopped;
    }

    pub fn fail(&mut self, cause: String) {
        self.end_as(
            Outcome::Fault {
                code: EXIT_NODE_FAULT,
                cause,
            },
            self.grace,
        );
    }

    pub fn resize(&self, size: TerminalSize) {
        self.capture.iter().for_each(|capture| capture.resize(size));
    }

    pub fn signal(&self, number: i32, first_only: bool) {
        let Ok(signal) = Signal::try_from(number) else {
            return;
        };
        match first_only {
            true => {
                if let Some(pid) = self.start.progress.pid().filter(|_| self.outcome.is_none()) {
                    queue_signal(pid, signal);
                }
            }
            // It may have ended since.
            false => descendants()
                .into_iter()
                .for_each(|pid| _ = kill(pid, signal)),
        }
    }

    pub fn stop(&mut self, signal: Signal, grace: Option<Micros>) {
        self.stopped |= self.outcome.is_none();
        // A process that is still starting takes no signal but SIGKILL, and may not even have been
        // made yet.
        self.start.progress.cancel();
        self.give_up_at = self
            .give_up_at
            .map(|at| at.min(Instant::now() + HANGS_AFTER));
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
                    if Some(reaped.pid) == self.start.progress.pid() {
                        self.outcome.get_or_insert(reaped.outcome);
                    }
                }
                // What the task leaves behind goes with it, as its room is about to be someone
                // else's.
                Ok(None) if self.outcome.is_some() && self.kill_at.is_none() => {
                    let (now, grace) = (Instant::now(), Duration::from_micros(self.grace));
                    self.sweep_at = Some(now + LINGER.min(grace / 2));
                    self.kill_at = Some(now + grace);
                    self.limit_at = None;
                    return;
                }
                Ok(None) => return,
                // There are no children, which is also so before the first is made.
                Err(_) => {
                    self.gone = self.outcome.is_some() || self.start.made_no_process();
                    return;
                }
            }
        }
    }

    pub fn flush(&mut self, call: CallId, offset: u64, wait: bool, outbox: &mut Outbox) {
        self.capture
            .iter_mut()
            .for_each(|capture| capture.note_read(offset));
        if self.watchers.len() == MAX_WATCHERS {
            outbox
                .reports
                .push(FromAgent::done(self.watchers.remove(0).0));
        }
        self.watchers.push((call, offset));
        self.store_output(outbox);
        let unanswered = self.watchers.pop_if(|last| !wait && last.0 == call);
        outbox
            .reports
            .extend(unanswered.map(|_| FromAgent::done(call)));
    }

    pub fn input(
        &mut self,
        call: CallId,
        offset: u64,
        bytes: Bytes,
        end: bool,
        outbox: &mut Outbox,
    ) {
        let Some(feed) = &mut self.feed else {
            return outbox.reports.push(FromAgent::done(call));
        };
        feed.accept(offset, bytes, end);
        let repeated = feed.call.replace(call);
        outbox
            .reports
            .extend(repeated.map(|call| answer_input(call, self.has_begun)));
        if self.has_begun {
            outbox.reports.extend(feed.write().map(FromAgent::done));
        }
    }

    /// Calls belong to a connection, and end with it.
    pub fn forget_calls(&mut self) {
        self.watchers.clear();
        self.feed.iter_mut().for_each(|feed| feed.call = None);
    }

    fn store_output(&mut self, outbox: &mut Outbox) {
        let Some(capture) = self.capture.as_mut().filter(|_| self.has_begun) else {
            return;
        };
        capture.store(self.is_slow || !self.watchers.is_empty());
        let available = capture.available();
        for (call, offset) in self
            .watchers
            .extract_if(.., |&mut (_, offset)| offset < available)
        {
            outbox.unkept.extend(capture.unkept(Some(offset)));
            outbox.reports.push(FromAgent::done(call));
        }
    }

    /// Returns how it ended, or else why the node can start no task.
    pub fn finish(mut self, outbox: &mut Outbox) -> Result<Exit, String> {
        let ended = self.started_at + self.started.elapsed().as_micros() as Micros;
        let failure = self
            .hang
            .take()
            .or_else(|| self.start.failure(self.outcome.as_ref()));
        let is_outage = matches!(failure, Some(Failure::Outage(_)));
        let is_unfit = is_outage || matches!(failure, Some(Failure::UnfitNode { .. }));
        let may_go_elsewhere = is_unfit || matches!(failure, Some(Failure::Node(_)));
        let capture = self.capture.take().filter(|_| !may_go_elsewhere);
        let output = capture.and_then(|mut capture| {
            while capture.read() {
                capture.store(false);
            }
            capture.store(false);
            outbox.unkept.extend(capture.unkept(None));
            self.usage.output_cut = capture.is_cut;
            capture.into_kept()
        });
        outbox.reports.extend(
            self.watchers
                .drain(..)
                .map(|(call, _)| FromAgent::done(call)),
        );
        let input_call = self.feed.take().and_then(|feed| feed.call);
        outbox
            .reports
            .extend(input_call.map(|call| answer_input(call, !may_go_elsewhere)));

        let may_have_run_out = self.is_slow
            || self.outcome != Some(Outcome::Exited(0))
            || self.start.enclosure.memory_limit() > 0;
        if may_have_run_out && self.start.enclosure.ran_out_of_memory() {
            self.verdict.get_or_insert(Outcome::OutOfMemory);
        }
        let unfit_node = self.verdict.is_none() && is_unfit;
        let own_outcome = match failure {
            Some(Failure::Node(cause)) => return Err(cause),
            Some(Failure::UnfitNode { code, cause } | Failure::Task { code, cause }) => {
                Outcome::Fault { code, cause }
            }
            Some(Failure::Outage(cause)) => Outcome::Fault {
                code: CANNOT_RUN,
                cause,
            },
            Some(Failure::Cancelled) => Outcome::Signalled(Signal::SIGTERM as i32),
            None => self.outcome.unwrap_or(Outcome::Lost),
        };
        let outcome = self.verdict.unwrap_or(own_outcome);
        if let limit @ 1.. = self.start.enclosure.memory_limit() {
            // A process's own figure counts libraries that others have paid for.
            let ran_out = outcome == Outcome::OutOfMemory;
            self.usage.peak_memory = if ran_out {
                limit
            } else {
                self.usage.peak_memory.min(limit)
            };
        }
        Ok(Exit {
            launch: self.launch,
            started: self.started_at,
            ended,
            outcome,
            stopped: self.stopped,
            unfit_node,
            is_outage,
            output,
            usage: self.usage,
        })
    }
}

/// Input that is refused is offered again, to whichever node has the task by then.
fn answer_input(call: CallId, is_taken: bool) -> FromAgent {
    match is_taken {
        true => FromAgent::done(call),
        false => FromAgent::Answer {
            call,
            result: Err("the task has not begun".into()),
        },
    }
}

/// Whether a process is in uninterruptible sleep, or has ended and waits for a parent or a thread
/// that is.
fn is_stuck(pid: Pid) -> bool {
    let stat = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.stat());
    stat.is_ok_and(|stat| matches!(stat.state, 'D' | 'Z'))
}
