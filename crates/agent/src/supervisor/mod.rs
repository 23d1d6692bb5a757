//! The supervisor: a single-threaded process that runs one grant's tasks, one after another.
//!
//! Being small, it spawns quickly, and with one for each grant, tasks are spawned on all cores. Being their
//! parent, it learns how they end whether or not the agent is there.

mod capture;
mod connection;
mod feed;
mod identity;
mod launcher;
mod limits;
mod spawn;
mod task;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use weir_api::agent::{Condition, Exit, FromAgent, Launch, Order, Outcome, TaskSpec};
use weir_api::units::now;

use self::connection::Connection;
use self::launcher::{Fault, Launcher};
use self::limits::Enclosure;
pub use self::limits::Limits;
use self::spawn::Spawner;
pub use self::spawn::can_spawn_into_cgroups;
use self::task::Task;
use crate::journal::{Entry, Journal};
use crate::lease::Lease;
use crate::link::{Binding, Command};
use crate::process_tree::ProcessId;

/// The program name under which the `weir` binary acts as a supervisor.
pub const NAME: &str = "weir-supervisor";
/// How long an exit may wait to be reported with others, while there are tasks in hand.
const REPORT_DELAY: Duration = Duration::from_millis(10);
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

struct Supervisor {
    own_id: ProcessId,
    listener: UnixListener,
    child_signals: SignalFd,
    journal: Journal,
    null: Rc<File>,
    usual_oom_score: String,
    agent: Option<Connection>,
    spawner: Spawner,
    binding: Option<Box<Binding>>,
    /// Or why there is none.
    enclosure: Result<Rc<Enclosure>, String>,
    lease: Option<Rc<Lease>>,
    launcher: Option<Launcher>,
    task: Option<Task>,
    queue: VecDeque<TaskSpec>,
    /// Exits are reported at once when no more than this many tasks are in hand.
    low_water: usize,
    reports: Vec<FromAgent>,
    report_by: Option<Instant>,
}

pub fn run() -> io::Result<()> {
    crate::close_inherited_files()?;
    nix::unistd::setsid()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"weir-supervisor")?;
    // Only SIGKILL ends a supervisor before its task, so `pkill weir` and the like lose no exit code.
    SigSet::all().thread_block()?;
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let mut supervisor = Supervisor {
        own_id: ProcessId::own()?,
        listener: io::stdin().as_fd().try_clone_to_owned()?.into(),
        child_signals: SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?,
        journal: Journal::new(File::from(io::stdout().as_fd().try_clone_to_owned()?)),
        null: File::options().read(true).write(true).open("/dev/null")?.into(),
        usual_oom_score: fs::read_to_string(OOM_SCORE)?,
        agent: None,
        spawner: Spawner::new()?,
        binding: None,
        enclosure: Err("it has no grant".into()),
        lease: None,
        launcher: None,
        task: None,
        queue: VecDeque::new(),
        low_water: 0,
        reports: Vec::new(),
        report_by: None,
    };
    // A task's output file is opened here, and must not reach either by way of /dev/stdout.
    nix::unistd::dup2_stdin(&*supervisor.null)?;
    nix::unistd::dup2_stdout(&*supervisor.null)?;
    supervisor.accept()?;
    while supervisor.agent.is_some() || supervisor.task.is_some() {
        supervisor.turn()?;
    }
    // The journal may now be the only record of an exit.
    supervisor.binding.as_ref().map_or(Ok(()), |_| supervisor.journal.sync())
}

impl Supervisor {
    fn turn(&mut self) -> io::Result<()> {
        let ready = self.wait()?;
        if let Some(task) = &mut self.task {
            let child_ended = ready.children && self.child_signals.read_signal()?.is_some();
            task.attend(ready.pipes, child_ended, &mut self.reports);
        } else if ready.children {
            self.child_signals.read_signal()?;
        }
        let mut urgent = self.reports.last().is_some_and(|report| matches!(report, FromAgent::Answer { .. }));
        if let Some(task) = self.task.take_if(|task| task.is_gone()) {
            let exit = task.finish(&mut self.reports);
            self.record(exit);
        }
        if ready.agent {
            let before = self.reports.len();
            match self.agent.as_mut().map(Connection::receive) {
                Some(Ok(commands)) => commands.into_iter().for_each(|command| self.obey(command)),
                _ => self.hang_up(),
            }
            urgent |= self.reports.len() > before;
        }
        if ready.listener {
            self.accept()?;
        }
        // Tasks sent ahead must not wait behind a long one while other grants could run them (R4).
        if self.task.as_ref().is_some_and(Task::is_slow)
            && self.queue.front().is_some_and(|next| next.own.is_none())
        {
            self.hand_back(false);
        }
        self.report(urgent || self.queue.len() <= self.low_water);
        self.start_next();
        Ok(())
    }

    fn wait(&self) -> io::Result<Ready> {
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        let mut fds = vec![readable(self.child_signals.as_fd()), readable(self.listener.as_fd())];
        fds.extend(self.agent.as_ref().map(|agent| readable(agent.as_fd())));
        let first_pipe = fds.len();
        fds.extend(self.task.iter().flat_map(Task::pipes));
        let deadline = self.task.as_ref().and_then(Task::deadline).into_iter().chain(self.report_by).min();
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        ppoll(&mut fds, timeout, None)?;
        let fired = |fd: &PollFd| fd.any().unwrap_or(true);
        Ok(Ready {
            children: fired(&fds[0]),
            listener: fired(&fds[1]),
            agent: self.agent.is_some() && fired(&fds[2]),
            pipes: fds[first_pipe..].iter().any(fired),
        })
    }

    /// A new agent takes over, and learns from the journal what the old one knew.
    fn accept(&mut self) -> io::Result<()> {
        self.hang_up();
        let mut agent = Connection::new(self.listener.accept()?.0);
        self.agent = agent.send(&[]).ok().map(|()| agent);
        Ok(())
    }

    /// Tasks that have not started are forgotten, as the journal does not have them.
    fn hang_up(&mut self) {
        self.agent = None;
        self.queue.clear();
        self.reports.clear();
        self.task.iter_mut().for_each(Task::forget_calls);
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Bind(binding) => self.bind(binding),
            Command::Release => {
                self.journal.clear();
                // It is inside another grant's, which must be able to go.
                if self.binding.as_ref().is_some_and(|binding| binding.host.is_some()) {
                    self.enclosure = Err("it has no grant".into());
                }
                (self.binding, self.launcher) = (None, None);
            }
            Command::Order(order) => self.carry_out(order),
            Command::Fail(cause) => {
                self.task.iter_mut().for_each(|task| task.fail(cause.clone()));
                self.hand_back(false);
            }
        }
    }

    fn bind(&mut self, binding: Box<Binding>) {
        // Tasks inherit both. One that reserves no memory is the first that the kernel kills.
        let score = if binding.reserves_memory { &self.usual_oom_score } else { "1000" };
        let limited = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, binding.open_files, most));
        if let Err(cause) = fs::write(OOM_SCORE, score).and(limited.map_err(io::Error::from)) {
            eprintln!("grant {}: cannot set the tasks' limits: {cause}", binding.grant);
        }
        if !self.enclosure.as_ref().is_ok_and(|enclosure| enclosure.suits(&binding.cgroup, binding.limits)) {
            // The old one goes first, as the new one has its name.
            self.enclosure = Err(String::new());
            self.enclosure = Enclosure::new(binding.cgroup.clone(), binding.limits)
                .map(Rc::new)
                .map_err(|cause| format!("cannot make a cgroup: {cause}"));
        }
        self.lease =
            self.lease.take().or_else(|| Lease::open(binding.lease.as_os_str().as_ref()).ok().map(Rc::new));
        // A failure shows when the first start cannot be written.
        let _ = self.journal.append(&Entry::Bound(binding.clone(), self.own_id));
        self.binding = Some(binding);
    }

    fn carry_out(&mut self, order: Order) {
        let Some(binding) = &self.binding else { return };
        match (order, &mut self.task) {
            (Order::Launch { program, tasks, first_open }, _)
                if program.is_some() || self.launcher.is_some() =>
            {
                if let Some(program) = program {
                    self.launcher = Some(Launcher::new(program, binding, self.null.clone()));
                }
                // A failure shows when the next start cannot be written.
                let _ = (first_open > 1).then(|| self.journal.append(&Entry::Settled(first_open)));
                self.queue.extend(tasks);
                self.low_water = self.queue.len() / 2;
                self.start_next();
            }
            (Order::Resize(size), Some(task)) => task.resize(size),
            (Order::Signal { launch, signal, first_only }, Some(task)) if task.launch == launch => {
                task.signal(signal, first_only)
            }
            (Order::TakeBack, _) => self.hand_back(false),
            (Order::Stop { signal, grace, only }, task) => {
                let is_meant = |launch| only.is_none_or(|only| only == launch);
                let signal = Signal::try_from(signal).unwrap_or(Signal::SIGTERM);
                task.iter_mut()
                    .filter(|task| is_meant(task.launch))
                    .for_each(|task| task.stop(signal, grace));
                self.hand_back_some(is_meant, false);
            }
            (Order::Flush { call, launch, offset, wait }, Some(task)) if task.launch == launch => {
                task.flush(call, offset, wait, &mut self.reports);
            }
            (Order::Input { call, offset, bytes, end }, Some(task)) => {
                task.input(call, offset, bytes, end, &mut self.reports);
            }
            (order, _) => self.reports.extend(order.refusal(binding.grant)),
        }
    }

    fn start_next(&mut self) {
        while let (None, Some(launcher), Some(spec)) = (&self.task, &mut self.launcher, self.queue.front()) {
            let (launch, started, lease) = (spec.launch, now(), self.lease.clone().filter(|_| spec.fenced));
            if spec.fenced && lease.is_none() {
                return self.refuse("cannot read its lease".into());
            }
            let enclosure =
                match (self.enclosure.clone(), self.journal.append(&Entry::Started(launch, started))) {
                    (_, Err(cause)) => return self.refuse(format!("cannot write a journal: {cause}")),
                    (enclosure, Ok(())) => enclosure.map_err(|cause| Fault { code: None, cause }),
                };
            let task = enclosure.and_then(|enclosure| {
                Task::start(launcher, spec, started, &mut self.spawner, enclosure, lease)
            });
            // Or the next user could enter this one's folder as /proc/self/cwd.
            std::env::set_current_dir("/").expect("the root is always there");
            match task {
                Ok(task) => self.task = Some(task),
                Err(Fault { code: Some(code), cause }) => {
                    self.record(Exit::bare(launch, started, Outcome::Fault { code, cause }))
                }
                Err(Fault { code: None, cause }) => {
                    // If this fails too, the launch passes for running until the grant is released.
                    let _ = self.journal.append(&Entry::Unstarted);
                    return self.refuse(cause);
                }
            }
            self.queue.pop_front();
            if self.task.is_none() {
                self.report(self.queue.is_empty());
            }
        }
    }

    /// The node is at fault, so the tasks go back untouched. The agent takes only the fault from the condition.
    fn refuse(&mut self, cause: String) {
        self.reports.push(FromAgent::Condition(Condition { fault: Some(cause), ..Condition::default() }));
        self.hand_back(true);
        self.report(true);
    }

    fn record(&mut self, exit: Exit) {
        if let Err(cause) = self.journal.append(&Entry::Ended(exit.clone())) {
            eprintln!("cannot write an exit to the journal: {cause}");
        }
        self.reports
            .extend(self.binding.as_ref().map(|binding| FromAgent::Exit { grant: binding.grant, exit }));
    }

    fn hand_back(&mut self, refused: bool) {
        self.hand_back_some(|_| true, refused);
    }

    fn hand_back_some(&mut self, is_meant: impl Fn(Launch) -> bool, refused: bool) {
        let launches: Vec<_> =
            self.queue.iter().map(|task| task.launch).filter(|&launch| is_meant(launch)).collect();
        if let Some(binding) = self.binding.as_ref().filter(|_| !launches.is_empty()) {
            self.queue.retain(|task| !is_meant(task.launch));
            self.reports.push(FromAgent::Unstarted { grant: binding.grant, launches, refused });
        }
    }

    fn report(&mut self, at_once: bool) {
        if !self.reports.is_empty() {
            let now = Instant::now();
            if !at_once && now < *self.report_by.get_or_insert(now + REPORT_DELAY) {
                return;
            }
            if self.agent.as_mut().is_some_and(|agent| agent.send(&self.reports).is_err()) {
                self.hang_up();
            }
        }
        self.reports.clear();
        self.report_by = None;
    }
}

struct Ready {
    children: bool,
    listener: bool,
    agent: bool,
    pipes: bool,
}
