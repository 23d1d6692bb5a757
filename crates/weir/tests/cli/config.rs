use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn each_fault_names_its_line_and_its_remedy() {
    let lab = Lab::new();
    for (config, words) in [
        (
            "[groups.a]\nwieght = 2",
            ["line 2", "wieght", "did you mean `weight`"],
        ),
        ("\n[policy]\ngrace = 'soon'", ["line 3", "soon", "90s"]),
        (
            "[groups.a]\nmax = { mem = 'lots' }",
            ["line 2", "lots", "4G"],
        ),
        (
            "[groups.a]\nmax = { gpus = 1 }",
            ["line 2", "gpus", "write `gpu`"],
        ),
        ("[groups.a]\nmax.mem = 512", ["line 2", "512", "add a unit"]),
        ("until = '1h'", ["line 1", "weir simulate", "remove it"]),
        ("[groups.a]\nweight = -1", ["line 2", "-1", "use 0"]),
        (
            "[groups.a]\nmin.cpu = 5\nmax.cpu = 4",
            ["line 2", "above its max of 4 CPUs", "raise the max"],
        ),
        (
            "[groups.a]\nmin.gpu = 1\n[groups.'a/x']\nmin.gpu = 2",
            ["line 2", "guaranteed 2 GPUs", "their sum"],
        ),
        (
            "[groups.a]\nmax.gpu = 1\n[groups.'a/x']\nmin.gpu = 2",
            ["line 2", "min of 2 GPUs", "below it"],
        ),
        ("[groups.'a//b']", ["line 1", "a//b", "vision/students"]),
        (
            "[groups.'1/2/3/4/5/6/7/8/9']",
            ["line 1", "9 levels", "at most 8"],
        ),
        (
            "[groups.a]\ndemand.cpu = 1",
            ["line 2", "weir quota", "remove it"],
        ),
        ("[policy]\ngrace = 30s", ["line 2", "30s", "quotes"]),
    ] {
        lab.write("bad.toml", config);
        lab.fails("up --detach --config bad.toml", &words);
    }
    lab.write(
        "bad.toml",
        (0..10_001)
            .map(|n| format!("[groups.g{n}]\n"))
            .collect::<String>(),
    );
    lab.fails("up --detach --config bad.toml", &["10001 groups", "10000"]);
    lab.fails(
        "up --detach --config missing.toml",
        &["missing.toml", "check the path"],
    );
    lab.fails("jobs", &["no cluster"]);
}

#[test]
fn a_reload_changes_the_rules_under_running_work_and_a_bad_one_changes_nothing() {
    let lab = Lab::with_config("--cpus 4", "groups.a.max.cpu = 1");
    let id = lab.submit(&format!("--group a --array 1-4 -- {UNTIL_GO}"));
    let running = || lab.job(id)["tasks"]["running"].clone();
    lab.write("config.toml", "groups.a.max.cpu = 2");
    lab.ok("reload");
    assert_eq!(running(), 2);

    lab.write("config.toml", "groups.a.max.cpu = 'many'");
    lab.fails("reload", &["line 1", "many", "stays in force"]);
    assert!(running() == 2 && lab.group("a")["max"]["cpu"] == 2);

    lab.write("config.toml", "");
    signal(lab.pid_in("home/weir.pid"), Signal::SIGHUP);
    eventually("the cap is gone", || running() == 4);
    lab.write("go", "");
    lab.ok("wait --all");
    assert_eq!(
        lab.json(&format!("job {id} --tasks"))
            .as_array()
            .unwrap()
            .len(),
        4
    );
}

#[test]
fn a_job_goes_to_the_group_that_lists_its_user_and_gets_the_default_memory() {
    let group = nix::unistd::Group::from_gid(nix::unistd::getgid())
        .unwrap()
        .unwrap()
        .name;
    let config = format!(
        "policy.default_mem = '64M'\ngroups.other.members = ['x']\ngroups.mine.members = ['@{group}']"
    );
    let lab = Lab::with_config("", &config);
    let job = lab.job(lab.submit("-- true"));
    assert!(
        job["group"] == "mine" && job["resources"]["mem"] == 64 << 20,
        "{job}"
    );

    let plain = Lab::up("");
    let job = plain.job(plain.submit("-- true"));
    assert_eq!(job["group"], job["user"]);
}

#[test]
fn the_example_configuration_loads() {
    let lab = Lab::with_config(
        "",
        &std::fs::read_to_string(repository().join("examples/weir.toml")).unwrap(),
    );
    assert_eq!(lab.group("vision")["weight"], 2.0);
}

#[test]
fn a_group_that_leaves_the_file_is_no_longer_guarded() {
    let groups = "policy.guard_shares = true\n[groups.a]\n";
    let lab = Lab::with_config("--cpus 4", &format!("{groups}[groups.class]"));
    lab.ok("run --group class -- true");
    let id = lab.submit(&format!("--group a --array 1-9 -- {UNTIL_GO}"));
    let running = || lab.job(id)["tasks"]["running"].clone();
    assert_eq!(running(), 2);
    lab.write("config.toml", groups);
    lab.ok("reload");
    eventually("the class's share is used", || running() == 4);
}
