//! Starts a process in a cgroup and as a user. `posix_spawn` can do neither, and `fork` is slower, so this
//! does as `posix_spawn` does inside: the child borrows our memory, and we stand still until it has gone.

#![expect(unsafe_code, reason = "no library offers this")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Gid, Pid, Uid};
use weir_api::agent::Outcome;

const STACK_BYTES: usize = 64 << 10;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub struct Process<'a> {
    pub path: &'a CStr,
    pub arguments: &'a [&'a CStr],
    pub environment: &'a [&'a CStr],
    pub streams: [BorrowedFd<'a>; 3],
    /// Its input is a terminal, which it is to control.
    pub has_terminal: bool,
    /// It is killed if we are, as nobody would then hold it to the lease.
    pub dies_with_us: bool,
    pub ids: Option<(Uid, Gid)>,
    /// The folder of a v2 cgroup, or the `tasks` file of each v1 one.
    pub cgroup_v2: Option<BorrowedFd<'a>>,
    pub cgroups_v1: &'a [std::fs::File],
}

pub enum Failure {
    /// The node is at fault.
    Prepare(Errno),
    Exec(Errno),
}

/// What the child needs, made beforehand as it may not allocate.
struct Errand<'a> {
    process: &'a Process<'a>,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    report: &'a AtomicI32,
}

/// The caller must have one thread and no signal handlers.
pub struct Spawner {
    stack: Vec<u128>,
    /// `CLONE_VM`, unless this machine lets users trace a process that has just ceased to be root.
    sharing: c_int,
    /// Shared with the child, which leaves there why it failed: negative if that was before `exec`.
    report: &'static AtomicI32,
}

impl Spawner {
    pub fn new() -> io::Result<Self> {
        // Children then need only unblock their signals.
        for signal in 1..=libc::SIGRTMAX() {
            // SAFETY: the default action runs none of our code.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        let is_traceable =
            std::fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|setting| setting.starts_with(b"1"));
        let sharing = if is_traceable { 0 } else { libc::CLONE_VM };
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: it asks for a new mapping, at no particular address.
        let page = unsafe { libc::mmap(null_mut(), size_of::<AtomicI32>(), access, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the page is aligned, zeroed, and never unmapped.
        Ok(Self {
            sharing,
            stack: vec![0; STACK_BYTES / size_of::<u128>()],
            report: unsafe { &*page.cast() },
        })
    }

    pub fn spawn(&mut self, process: &Process) -> Result<Pid, Failure> {
        let pointers = |texts: &[&CStr]| texts.iter().map(|text| text.as_ptr()).chain([null()]).collect();
        let (arguments, environment) = (pointers(process.arguments), pointers(process.environment));
        let errand = Errand { process, arguments, environment, report: self.report };
        let (errand, stack) =
            ((&raw const errand).cast_mut().cast(), self.stack.as_mut_ptr_range().end.cast());
        let pid = match process.cgroup_v2 {
            // Moving into a v2 cgroup stalls for milliseconds. Starting in one takes `clone3`, which cannot be given
            // a function and a stack, so this child gets a copy of our memory.
            Some(cgroup) => {
                let (flags, fd) = (libc::CLONE_VFORK as u64 | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
                let arguments = [flags, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, fd];
                // SAFETY: the array is laid out as `struct clone_args`, and the child never returns here.
                match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
                    0 => child(errand),
                    pid => pid as c_int,
                }
            }
            // SAFETY: the stack and the errand outlive the child's use of them, as CLONE_VFORK stops us until then.
            None => unsafe {
                libc::clone(child, stack, self.sharing | libc::CLONE_VFORK | libc::SIGCHLD, errand)
            },
        };
        let pid = Pid::from_raw(Errno::result(pid).map_err(Failure::Prepare)?);
        let failure = match self.report.swap(0, Ordering::Relaxed) {
            0 => return Ok(pid),
            errno @ 1.. => Failure::Exec(Errno::from_raw(errno)),
            errno => Failure::Prepare(Errno::from_raw(-errno)),
        };
        let _ = nix::sys::wait::waitpid(pid, None);
        Err(failure)
    }
}

extern "C" fn child(errand: *mut c_void) -> c_int {
    // SAFETY: it points to a live errand, whose lists end in null. Only system calls are made, and the ids are set
    // by raw ones, as libc's would act on the parent's list of threads.
    unsafe {
        let Errand { process, arguments, environment, report } = &*errand.cast::<Errand>();
        let no_signals: libc::sigset_t = std::mem::zeroed();
        let is_ready = process
            .cgroups_v1
            .iter()
            .all(|tasks| libc::write(tasks.as_raw_fd(), c"0".as_ptr().cast(), 1) == 1)
            && (0..).zip(process.streams).all(|(number, stream)| libc::dup2(stream.as_raw_fd(), number) >= 0)
            && match process.has_terminal {
                true => libc::setsid() >= 0 && libc::ioctl(0, libc::TIOCSCTTY, 0) == 0,
                false => libc::setpgid(0, 0) == 0,
            }
            && process.ids.is_none_or(|(uid, gid)| {
                let (uid, gid) = (uid.as_raw(), gid.as_raw());
                libc::syscall(libc::SYS_setresgid, gid, gid, gid) == 0
                    && libc::syscall(libc::SYS_setresuid, uid, uid, uid) == 0
            })
            && (!process.dies_with_us || libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) == 0)
            && libc::sigprocmask(libc::SIG_SETMASK, &no_signals, null_mut()) == 0;
        if is_ready {
            libc::execve(process.path.as_ptr(), arguments.as_ptr(), environment.as_ptr());
        }
        report.store(if is_ready { Errno::last_raw() } else { -Errno::last_raw() }, Ordering::Relaxed);
        libc::_exit(127)
    }
}

/// It takes Linux 5.7, and some containers forbid it. Given a bad file, a kernel that has it says just that.
pub fn can_spawn_into_cgroups() -> bool {
    let arguments = [CLONE_INTO_CGROUP, 0, 0, 0, 0, 0, 0, 0, 0, 0, i32::MAX as u64];
    // SAFETY: the array is laid out as `struct clone_args`, and no file has that number, so no child is made.
    let result = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    Errno::result(result) == Err(Errno::EBADF)
}

/// Unlike `kill`, this lets the process tell that the signal was for it alone.
pub fn queue_signal(pid: Pid, signal: nix::sys::signal::Signal) {
    // SAFETY: the value is never read as a pointer.
    unsafe { libc::sigqueue(pid.as_raw(), signal as c_int, libc::sigval { sival_ptr: null_mut() }) };
}

/// A child that has ended, and what it and those that it waited for used.
pub struct Reaped {
    pub pid: Pid,
    pub outcome: Outcome,
    pub cpu: Duration,
    pub peak_memory: u64,
}

/// The next child that has ended, if any has. An error means that there are no children.
pub fn reap() -> Result<Option<Reaped>, Errno> {
    // SAFETY: both are plain numbers, for the kernel to fill in.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: as above.
    let pid =
        Errno::result(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage) })?;
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok((pid > 0).then(|| Reaped {
        pid: Pid::from_raw(pid),
        outcome: match libc::WIFEXITED(status) {
            true => Outcome::Exited(libc::WEXITSTATUS(status)),
            false => Outcome::Signalled(libc::WTERMSIG(status)),
        },
        cpu: span(usage.ru_utime) + span(usage.ru_stime),
        peak_memory: usage.ru_maxrss as u64 * 1024,
    }))
}
