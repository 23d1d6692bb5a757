use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

/// Runs a script where no other test's cluster has claimed the machine. `other` acts as another
/// user.
fn on_an_empty_machine(script: &str) -> (String, String) {
    let lab = Lab::new();
    set_permissions(lab.path(""), Permissions::from_mode(0o777)).unwrap();
    std::fs::copy(WEIR, lab.path("weir")).unwrap();
    let prelude = r#"unset WEIR_HOME XDG_STATE_HOME; export HOME=$PWD/root
        other() { HOME=$PWD/other setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }"#;
    let output = lab
        .program("unshare")
        .args(["--net", "sh", "-c", &format!("{prelude}\n{script}")])
        .output()
        .unwrap();
    (text(&output.stdout), text(&output.stderr))
}

#[test]
fn state_is_private_whatever_the_umask() {
    let lab = Lab::new();
    let script = r#"umask 0; mkdir home; "$WEIR" run -- head -c 9999 /dev/zero"#;
    assert!(
        lab.program("sh")
            .args(["-c", script])
            .output()
            .unwrap()
            .status
            .success()
    );
    for name in ["weir.db", "weir.db-wal", "weir.log", "up.json", "node"] {
        assert_eq!(
            lab.path("home")
                .join(name)
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o077,
            0,
            "{name}"
        );
    }
}

#[test]
fn another_user_is_refused_by_a_private_cluster_even_if_the_socket_is_open_to_them() {
    if !is_root() {
        return;
    }
    let (out, errors) = on_an_empty_machine(
        r#"export WEIR_HOME=$PWD/open; other ./weir run -- echo secret > /dev/null; chmod 777 open
        third() { setpriv --reuid 1 --regid 1 --clear-groups "$@"; }
        third ./weir logs 1 || echo no
        third curl --silent --unix-socket open/weir.sock http://weir/v1/jobs | grep -c 'only user nobody'
        other ./weir down && echo stopped"#,
    );
    assert_eq!(out, "no\n1\nstopped\n", "{errors}");
}

#[test]
fn no_second_cluster_starts_beside_another_users_unasked() {
    if !is_root() {
        return;
    }
    let (out, errors) = on_an_empty_machine(
        r#"other ./weir run -- id -u
        ./weir run -- true || echo no; ./weir up --detach || echo no
        other ./weir down
        ./weir run -- id -u; other ./weir run --chdir / -- id -u; ./weir down"#,
    );
    assert_eq!(out, "65534\nno\nno\n0\n65534\n", "{errors}");
    assert!(
        errors.matches("only the tasks of user nobody").count() == 2,
        "{errors}"
    );
}
