//! One HTML page that sets the policies side by side. It has no script and fetches nothing.

mod chart;
mod headline;
mod page;
mod recorder;
mod subjects;
mod waits;
mod words;

pub use page::page;
pub use recorder::{Recorder, Run};
pub use words::{machine, number, span};
