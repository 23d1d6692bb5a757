//! Starts a process in a cgroup and as a user. `posix_spawn` can do neither, and `fork` is slower,
//! so this does as `posix_spawn` does inside: the child borrows our memory, and the calling thread
//! stands still until it has gone.

#![expect(unsafe_code, reason = "no library offers this")]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Gid, Pid, Uid};
use weir_protocol::agent::Outcome;

use super::child::{Child, ProcessSpec};
use super::progress::Progress;

/// The child calls a few short functions, and has no large values.
const STACK_BYTES: usize = 64 << 10;
/// The flag of clone3(2), which is too wide for the `c_int` that other flags have.
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The kernel's `struct clone_args`, as of Linux 5.7.
#[derive(Default)]
#[repr(C, align(8))]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

/// A process that has a spawner must have no signal handlers.
pub struct Spawner {
    stack: Vec<u128>,
    /// `CLONE_VM`, unless this machine lets users trace a process that has just ceased to be root.
    sharing: c_int,
    null: File,
    pub progress: &'static Progress,
}

impl Spawner {
    /// Call this before the process starts a thread.
    pub fn new() -> io::Result<Self> {
        restore_default_signal_actions();
        let is_traceable = std::fs::read("/proc/sys/fs/suid_dumpable")
            .is_ok_and(|setting| setting.starts_with(b"1"));
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // The mapping is shared, so that a child which has a copy of our memory can write to it
        // too.
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
        // SAFETY: the call asks for a new mapping, at no particular address.
        let page = unsafe { libc::mmap(null_mut(), size_of::<Progress>(), access, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            stack: vec![0; STACK_BYTES / size_of::<u128>()],
            sharing: if is_traceable { 0 } else { libc::CLONE_VM },
            null: File::options().read(true).write(true).open("/dev/null")?,
            // SAFETY: the page is aligned, zeroed, and never unmapped.
            progress: unsafe { &*page.cast() },
        })
    }

    /// Returns once the child has become its program or has ended, which on a hung file system may
    /// be never.
    pub fn spawn(&mut self, process: &ProcessSpec, ids: Option<(Uid, Gid)>) -> Result<(), Errno> {
        let mut child = Child::new(process, ids, self.null.as_raw_fd(), self.progress);
        let flags = libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID;
        let pid_address = self.progress.pid_address();
        let result = match process.cgroup_v2 {
            // Moving into a v2 cgroup stalls for milliseconds. Starting in one takes `clone3`,
            // which cannot be given a function and a stack, so this child gets a copy of our
            // memory.
            Some(cgroup) => {
                let arguments = CloneArgs {
                    flags: flags as u64 | CLONE_INTO_CGROUP,
                    parent_tid: pid_address as u64,
                    exit_signal: libc::SIGCHLD as u64,
                    cgroup: cgroup as u64,
                    ..CloneArgs::default()
                };
                // SAFETY: the arguments have the kernel's layout, and the child never returns here.
                match unsafe {
                    libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
                } {
                    0 => child.run(),
                    pid => pid as c_int,
                }
            }
            None => {
                let stack = self.stack.as_mut_ptr_range().end.cast();
                let flags = flags | self.sharing | libc::SIGCHLD;
                // SAFETY: the stack and `child` outlive their use, as CLONE_VFORK stops this thread
                // until then.
                unsafe {
                    libc::clone(
                        run_child,
                        stack,
                        flags,
                        (&raw mut child).cast(),
                        pid_address,
                    )
                }
            }
        };
        Errno::result(result).map(drop)
    }
}

extern "C" fn run_child(child: *mut c_void) -> c_int {
    // SAFETY: the pointer is to a live `Child`, which nothing else uses meanwhile.
    unsafe { &mut *child.cast::<Child>() }.run()
}

/// A task would inherit a signal that whoever started the agent ignored. The C library's `signal`
/// will not touch the two signals that it keeps for itself, so this asks the kernel.
fn restore_default_signal_actions() {
    // The kernel's `struct sigaction` is no larger than this, and means the default action when it
    // is all zeroes.
    let default_action = [0u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs none of our code.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                &default_action,
                null_mut::<c_void>(),
                size_of::<u64>(),
            )
        };
    }
}

/// Sets the groups of the calling thread alone, for the processes that it makes to inherit.
pub fn set_thread_groups(groups: &[Gid]) -> Result<(), Errno> {
    let groups: Vec<libc::gid_t> = groups.iter().map(|group| group.as_raw()).collect();
    // SAFETY: the pointer and the length are a vector's.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })
        .map(drop)
}

/// Whether a process can be started in a v2 cgroup. That takes Linux 5.7, and some containers
/// forbid it. A kernel that allows it answers a bad descriptor with `EBADF`.
pub fn can_spawn_into_cgroups() -> bool {
    let arguments = CloneArgs {
        flags: CLONE_INTO_CGROUP,
        cgroup: i32::MAX as u64,
        ..CloneArgs::default()
    };
    // SAFETY: the arguments have the kernel's layout, and no file has that number, so no child is
    // made.
    let result = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    Errno::result(result) == Err(Errno::EBADF)
}

/// Unlike `kill`, this lets the process tell that the signal was for it alone.
pub fn queue_signal(pid: Pid, signal: nix::sys::signal::Signal) {
    // SAFETY: the value is never read as a pointer.
    unsafe {
        libc::sigqueue(
            pid.as_raw(),
            signal as c_int,
            libc::sigval {
                sival_ptr: null_mut(),
            },
        )
    };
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
    let mut status = 0;
    // SAFETY: the struct has only plain numbers, so all zeroes are a valid value.
    let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
    // SAFETY: both pointers are to live values, for the kernel to fill in.
    let pid = Errno::result(unsafe {
        libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage)
    })?;
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Ok((pid > 0).then(|| Reaped {
        pid: Pid::from_raw(pid),
        outcome: if libc::WIFEXITED(status) {
            Outcome::Exited(libc::WEXITSTATUS(status))
        } else {
            Outcome::Signalled(libc::WTERMSIG(status))
        },
        cpu: span(usage.ru_utime) + span(usage.ru_stime),
        // The kernel counts this in KiB.
        peak_memory: usage.ru_maxrss as u64 * 1024,
    }))
}
