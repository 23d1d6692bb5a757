//! A daemon's life, from locking its home to tidying it.

use weir_client::Home;
use weir_protocol::Error;

use super::options::{Options, Role};
use super::runtime::new_runtime;
use super::started::Started;
use super::{failover, files, lock, log, standalone};

/// Runs until the daemon is told to stop.
pub fn serve(
    role: Role,
    home: &Home,
    options: &Options,
    on_ready: impl FnOnce(&Started),
) -> Result<(), Error> {
    log::start()?;
    // Jobs are stored under the user's name, so the daemon must not start if the directory cannot
    // give that name.
    weir_client::users::own_name()?;
    files::prepare(home)?;
    let lock = lock::acquire(role, home)?;
    lock.exit_when_claimed_by_another();
    let runtime = new_runtime()?;
    let result = match options.etcd.access() {
        Some(access) => failover::run(&runtime, home, options, &access, on_ready),
        None => runtime.block_on(standalone::run(role, home, options, on_ready)),
    };
    runtime.shutdown_background();
    if lock.is_held() {
        for ending in ["sock", "pid"] {
            // Only the lock says whether a daemon runs, so a file left over does no harm.
            let _ = std::fs::remove_file(role.file(home, ending));
        }
    }
    result
}
