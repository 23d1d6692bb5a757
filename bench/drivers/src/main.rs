//! The parts of the benchmarks that Python would be too slow for.

mod bare_spawn;
mod core_alone;
mod history;
mod stand_ins;
mod without_a_rule;

use clap::Parser;

#[derive(Parser)]
enum Driver {
    Core(core_alone::Options),
    Agents(stand_ins::Options),
    History(history::Options),
    Spawn(bare_spawn::Options),
    Rules(without_a_rule::Options),
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match Driver::parse() {
        Driver::Core(options) => core_alone::run(&options),
        Driver::Agents(options) => stand_ins::run(options),
        Driver::History(options) => history::run(options),
        Driver::Rules(options) => without_a_rule::run(&options),
        Driver::Spawn(options) => bare_spawn::run(&options),
    }
}
