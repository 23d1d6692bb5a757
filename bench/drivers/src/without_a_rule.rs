use std::error::Error;
use std::path::PathBuf;

use weir_core::Rule;
use weir_sim::trace::{self, Contents};
use weir_sim::{Policy, Simulation};

/// Play a scenario or a log under Weir, and under Weir without each rule. Prints a line of JSON for
/// each
#[derive(clap::Args)]
pub struct Options {
    file: PathBuf,
    #[arg(long)]
    cpus: Option<u64>,
}

/// The scheduler's rules that can be switched off, to measure what each is worth.
const RULES: [Rule; 6] = [
    Rule::EarlyReservations,
    Rule::Prediction,
    Rule::ShortestFirst,
    Rule::LeadTime,
    Rule::Convoys,
    Rule::Moving,
];

pub fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let mut workload = match trace::open(&options.file)? {
        Contents::Scenario(scenario) => (*scenario).into(),
        Contents::Trace(log) => {
            let cpus = options.cpus.map(|cpus| cpus * 1000);
            let options = trace::Options {
                cpus,
                ..trace::Options::default()
            };
            let (workload, _notes) = log.read(options)?;
            workload
        }
    };
    for without in [None].into_iter().chain(RULES.map(Some)) {
        workload.config.rules.policy.without = without;
        let mut simulation = Simulation::new(&workload, Policy::Weir)?;
        while simulation.advance().is_some() {}
        let without = without.map(|rule| format!("{rule:?}"));
        let (summary, _) = simulation.finish();
        let result = serde_json::json!({ "without": without, "summary": summary });
        println!("{result}");
    }
    Ok(())
}
