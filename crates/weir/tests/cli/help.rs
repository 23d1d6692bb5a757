use crate::harness::*;

/// After a change, renew it with `weir --help > crates/weir/tests/cli/help.txt`.
const SNAPSHOT: &str = include_str!("help.txt");

/// Each command's name and its line in the help.
fn listed_commands() -> Vec<(&'static str, &'static str)> {
    let (list, _) = SNAPSHOT.split_once("Options:").unwrap();
    let lines = list
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.split_once("  "));
    lines
        .map(|(name, summary)| (name, summary.trim()))
        .collect()
}

#[test]
#[cfg(feature = "kube")]
fn the_help_describes_every_command_in_groups() {
    let lab = Lab::new();
    for line in ["--help", "-h", "help"] {
        assert_eq!(
            text(
                &lab.command(line)
                    .env_remove("COLUMNS")
                    .output()
                    .unwrap()
                    .stdout
            ),
            SNAPSHOT,
            "{line}"
        );
    }
    lab.fails("", &["Run jobs:"]);
}

#[test]
fn man_pages_and_completions_have_the_descriptions() {
    let lab = Lab::new();
    lab.ok("man pages");
    let page = lab
        .read("pages/weir.1")
        .replace("\\*(Aq", "'")
        .replace('\\', "");
    let completions = lab.ok("completions fish").replace('\\', "");
    let commands = listed_commands();
    assert!(commands.len() > 30);
    for (name, summary) in commands
        .into_iter()
        .filter(|(name, _)| !["help", "kube"].contains(name))
    {
        assert!(
            page.contains(summary) && completions.contains(summary),
            "{name}"
        );
    }
}

#[test]
#[cfg(feature = "kube")]
fn every_command_has_examples_in_its_help() {
    let lab = Lab::new();
    for (name, _) in listed_commands()
        .into_iter()
        .filter(|&(name, _)| name != "help")
    {
        let help = lab.ok(&format!("{name} --help"));
        let (_, examples) = help.split_once("Examples:").unwrap_or_default();
        assert!(examples.contains(&format!("weir {name}")), "{help}");
    }
}
