use std::error::Error;
use std::process::Command;
use std::time::Instant;

/// Start a command again and again on every core, and do nothing else: the floor under any launch
/// rate
#[derive(clap::Args)]
pub struct Options {
    tasks: usize,
    program: String,
    arguments: Vec<String>,
}

pub fn run(options: &Options) -> Result<(), Box<dyn Error>> {
    let threads = std::thread::available_parallelism()?.get();
    let began = Instant::now();
    let tasks_per_thread = options.tasks / threads;
    let null = std::fs::File::create("/dev/null")?;
    let run_tasks = || {
        for _ in 0..tasks_per_thread {
            let status = Command::new(&options.program)
                .args(&options.arguments)
                .stdout(null.try_clone().unwrap())
                .status()
                .unwrap();
            assert!(status.success());
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(run_tasks);
        }
    });
    let rate = (tasks_per_thread * threads) as f64 / began.elapsed().as_secs_f64();
    println!("{rate}");
    Ok(())
}
