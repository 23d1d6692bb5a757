//! Decides whether more of a user's output may go on the node's disk (R10).
//!
//! Each supervisor decides for itself, from the disk's free space and the users' counters. So the
//! bounds hold however fast a task writes, and while the agent is away.

use std::cell::OnceCell;
use std::fmt;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use weir_protocol::limits::disk_floor;
use weir_protocol::units::show_size;

use crate::folder::usage::{Amount, Counter, Disk, heaviest, key_of};
use crate::link::Binding;

/// A verdict stands for this long, so that neither many small writes nor many refused ones cost a
/// review each.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// Between reviews, a supervisor may write the tightest bound divided by this. A node has a few
/// hundred supervisors at most, so together they pass a bound by a small part of it.
const UNCHECKED_PART: i64 = 2048;
/// The inodes to leave free: a little more than a large Python environment takes.
const MIN_FREE_INODES: u64 = 100_000;
/// No output at all goes into the last quarter of the floor, which is left for the journals.
const RESERVED_PART: i64 = 4;
/// A user who has less than the floor divided by this did not fill the disk, even if nobody has
/// more.
const LIGHT_PART: i64 = 8;

/// Why output is not kept.
#[derive(Clone, Debug)]
pub enum Shortage {
    User { max_bytes: u64 },
    Disk,
    Error(String),
}

impl From<io::Error> for Shortage {
    fn from(cause: io::Error) -> Self {
        Self::Error(cause.to_string())
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::User { max_bytes } => write!(
                formatter,
                "its user has {} of output on this node, which is `max_output_per_user`",
                show_size(*max_bytes)
            ),
            Self::Disk => write!(
                formatter,
                "the node's disk is nearly full (`min_free_disk`)"
            ),
            Self::Error(cause) => write!(formatter, "the node cannot write it: {cause}"),
        }
    }
}

pub struct OutputBudget {
    user: String,
    logs: PathBuf,
    /// For each of these two, 0 is no bound.
    max_bytes: u64,
    min_free_disk: u64,
    /// The counter is opened at the first write, as most short tasks make none.
    counter: OnceCell<Counter>,
    /// What has been written, but not yet added to the counter.
    uncounted: Amount,
    /// How much more may be written without another review, or why nothing may, and when that was
    /// decided.
    verdict: Option<(Result<Amount, Shortage>, Instant)>,
}

impl OutputBudget {
    pub fn new(user: &str, binding: &Binding) -> Self {
        Self {
            user: user.into(),
            logs: binding.logs.as_os_str().into(),
            max_bytes: binding.max_output_per_user,
            min_free_disk: binding.min_free_disk,
            counter: OnceCell::new(),
            uncounted: Amount::default(),
            verdict: None,
        }
    }

    /// What the user is known by in the node's files.
    pub fn key(&self) -> String {
        key_of(&self.user)
    }

    /// Asks for room, and counts it as taken if it is given.
    pub fn take(&mut self, wanted: Amount) -> Result<(), Shortage> {
        if self
            .verdict
            .as_ref()
            .is_some_and(|(_, at)| at.elapsed() >= REVIEW_EVERY)
        {
            self.verdict = None;
        }
        match &mut self.verdict {
            Some((Err(shortage), _)) => return Err(shortage.clone()),
            Some((Ok(unchecked), _)) if wanted.fits_in(*unchecked) => {
                *unchecked = *unchecked - wanted
            }
            _ => {
                let verdict = self.review(wanted);
                self.verdict = Some((verdict.clone(), Instant::now()));
                verdict?;
            }
        }
        self.count(wanted);
        Ok(())
    }

    /// Counts room that was taken without asking.
    pub fn count(&mut self, taken: Amount) {
        self.uncounted = self.uncounted + taken;
    }

    /// Takes back room that could not be written to after all, and refuses more for a while.
    pub fn give_back(&mut self, unused: Amount, shortage: Shortage) {
        self.uncounted = self.uncounted - unused;
        self.verdict = Some((Err(shortage), Instant::now()));
    }

    /// Returns how much more than `wanted` may be written before the next review.
    fn review(&mut self, wanted: Amount) -> Result<Amount, Shortage> {
        let used = self.update_counter()? + wanted;
        let mut tightest = Amount {
            bytes: i64::MAX,
            files: i64::MAX,
        };
        if self.max_bytes > 0 {
            if used.bytes > self.max_bytes as i64 {
                return Err(Shortage::User {
                    max_bytes: self.max_bytes,
                });
            }
            tightest.bytes = self.max_bytes as i64;
        }
        if self.min_free_disk > 0 {
            let disk = Disk::of(&self.logs)?;
            let left = disk.free - wanted;
            let floor = disk_floor(self.min_free_disk, disk.size.bytes as u64) as i64;
            if left.bytes < floor
                && is_cut(left.bytes, floor, used.bytes, heaviest(&self.logs).bytes)
            {
                return Err(Shortage::Disk);
            }
            tightest.bytes = tightest.bytes.min(floor);

            // A file system that makes inodes as it needs them says that it has none.
            if disk.size.files > 0 {
                let floor = disk_floor(MIN_FREE_INODES, disk.size.files as u64) as i64;
                let is_short = wanted.files > 0 && left.files < floor;
                if is_short && is_cut(left.files, floor, used.files, heaviest(&self.logs).files) {
                    return Err(Shortage::Disk);
                }
                tightest.files = if left.files < floor { 0 } else { floor };
            }
        }
        Ok(Amount {
            bytes: tightest.bytes / UNCHECKED_PART,
            files: tightest.files / UNCHECKED_PART,
        })
    }

    /// Returns all that the user has on the node.
    fn update_counter(&mut self) -> io::Result<Amount> {
        let counter = match self.counter.get() {
            Some(counter) => counter,
            None => {
                let opened = Counter::open(&self.logs, &self.key())?;
                self.counter.get_or_init(|| opened)
            }
        };
        if let Some(total) = counter.try_add(self.uncounted)? {
            self.uncounted = Amount::default();
            return Ok(total);
        }
        Ok(counter.read()? + self.uncounted)
    }
}

impl Drop for OutputBudget {
    fn drop(&mut self) {
        if let Some(counter) = self.counter.get() {
            // What cannot be added now is found by the agent's next count.
            let _ = counter.add(self.uncounted);
        }
    }
}

/// Whether a user who has `used` is cut short, when only `left` of the `floor` is free. At the
/// floor, only the user who has most is. As the free space shrinks, so does the amount at which a
/// user is cut, down to nothing at the reserve.
fn is_cut(left: i64, floor: i64, used: i64, heaviest: i64) -> bool {
    let reserve = floor / RESERVED_PART;
    if left <= reserve {
        return true;
    }
    let part_left = (left - reserve) as f64 / (floor - reserve) as f64;
    used as f64 >= part_left * heaviest.max(floor / LIGHT_PART) as f64
}

#[cfg(test)]
mod tests {
    use super::is_cut;

    #[test]
    fn past_the_floor_the_heaviest_user_is_cut_first_and_everyone_at_the_reserve() {
        let cut_users = |left| [10_000, 4_000, 10].map(|used| is_cut(left, 1_000, used, 10_000));
        assert_eq!(cut_users(999), [true, false, false]);
        assert_eq!(cut_users(500), [true, true, false]);
        assert_eq!(cut_users(250), [true, true, true]);
    }

    #[test]
    fn a_light_user_goes_on_when_something_else_has_filled_the_disk() {
        assert!(!is_cut(500, 1_000, 10, 10));
    }
}
