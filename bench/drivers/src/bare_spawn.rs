use std::error::Error;
use std::process::Command;
use std::time::Instant;

/// Start a command again and again on every core, and do nothing else: the floor under any launch rate
#[derive(clap::Args)]
pub struct Options {
    tasks: usize,
    program: String,
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let (threads, began) = (std::thread::available_parallelism()?.get(), Instant::now());
    let (each, null) = (options.tasks / threads, std::fs::File::create("/dev/null")?);
    let spawn = || {
        (0..each).for_each(|_| {
            assert!(
                Command::new(&options.program)
                    .args(&options.arguments)
                    .stdout(null.try_clone().unwrap())
                    .status()
                    .unwrap()
                    .success()
            )
        })
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(spawn)));
    println!(
        "{}",
        (each * threads) as f64 / began.elapsed().as_secs_f64()
    );
    Ok(())
}
