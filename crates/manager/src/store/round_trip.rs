//! Whatever is accepted can be read back. Each property sends records through the journal's encoding and a real store.

use std::collections::BTreeMap;
use std::fmt::Debug;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weir_config::Config;
use weir_core::{PastUse, UseOf};
use weir_protocol::admin::{Token, TokenKind};
use weir_protocol::agent::{Condition, KeptOutput, Outcome, decode, encode};
use weir_protocol::grants::{self, Event, ReleaseCause};
use weir_protocol::{Action, Reason, ReasonCode, Resources, State, TaskAction, Usage};

use super::*;
use crate::groups::Account;
use crate::intake;

struct Scratch {
    store: Store,
    readers: Readers,
    _home: tempfile::TempDir,
}

impl Scratch {
    /// A store with these records, as a standby would have it.
    fn with(records: Vec<Record>) -> Self {
        let home = tempfile::tempdir().unwrap();
        let store = Store::open(&home.path().join(FILE)).unwrap();
        let followed: Vec<Record> = decode(&encode(&records)).unwrap();
        assert_same(&followed, &records);
        store.commit(&followed).unwrap();
        Self {
            store,
            readers: Readers::new(home.path().join(FILE)),
            _home: home,
        }
    }
}

/// The debug form has every field, and prints floats exactly.
#[track_caller]
fn assert_same(read: &impl Debug, written: &impl Debug) {
    assert_eq!(format!("{read:?}"), format!("{written:?}"));
}

fn wait<T>(read: impl Future<Output = Result<T, Error>>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(read)
        .unwrap()
}

/// As a request's body is read.
fn parse<T: DeserializeOwned>(body: &Value) -> Option<T> {
    serde_json::from_str(&body.to_string()).ok()
}

fn admin() -> Account {
    Account::new("root".into(), Vec::new(), "root", &Config::default())
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof!["[a-z]{1,8}", "(?s).{0,12}", r#"[İẞǅΣς\x00\n"\\'%é😀]{1,4}"#]
}

/// An argument, as a string or as any bytes.
fn os_text() -> impl Strategy<Value = Value> {
    prop_oneof![
        "[^\x00]{1,12}".prop_map(Value::from),
        vec(1..=255u8, 1..8).prop_map(Value::from)
    ]
}

fn resources() -> impl Strategy<Value = Value> {
    let name = prop_oneof![
        4 => prop_oneof![Just("cpu"), Just("MEM"), Just("Licence")].prop_map(String::from),
        3 => r"[\p{L}\p{N}_./:-]{1,6}",
        1 => "[İẞǅΣȺK]{1,3}",
        1 => "Ⱥ{80,128}",
    ];
    let amount = prop_oneof![
        (0..64u64).prop_map(Value::from),
        (0..=4_000_000_000_000_000u64).prop_map(Value::from),
        (0.0..16.0, -3..15)
            .prop_map(|(digits, power): (f64, i32)| Value::from(digits * 10f64.powi(power))),
        "[1-9][0-9]{0,14}".prop_map(Value::from),
    ];
    btree_map(name, amount, 0..3).prop_map(|amounts| json!(amounts))
}

fn accepted_resources() -> impl Strategy<Value = Resources> {
    let accept =
        |body: Value| parse(&body).filter(|resources: &Resources| resources.check_names().is_ok());
    resources().prop_filter_map("refused on the way in", accept)
}

/// Instants and counts that SQLite's signed integers can hold.
fn number() -> impl Strategy<Value = u64> {
    0..1u64 << 62
}

fn state() -> impl Strategy<Value = State> {
    prop::sample::select(
        &[
            State::Waiting,
            State::Running,
            State::Succeeded,
            State::Failed,
            State::Cancelled,
        ][..],
    )
}

fn action() -> impl Strategy<Value = Action> {
    prop::sample::select(&[Action::Cancel, Action::Kill, Action::Interrupt][..])
}

fn reason() -> impl Strategy<Value = Option<Reason>> {
    let code = prop::sample::select(&[ReasonCode::Exit, ReasonCode::DependencyFailed][..]);
    option::of(
        (code, text(), option::of(text())).prop_map(|(code, message, cancelled_by)| Reason {
            code,
            message,
            cancelled_by,
        }),
    )
}

fn task() -> impl Strategy<Value = TaskId> {
    any::<(u32, u32)>().prop_map(TaskId::from)
}

fn usage() -> impl Strategy<Value = Usage> {
    (0.0..1e9, number(), any::<bool>()).prop_map(|(cpu_seconds, peak_memory, output_cut)| Usage {
        cpu_seconds,
        peak_memory,
        output_cut,
    })
}

prop_compose! {
    fn submission()(
        command in vec(os_text(), 1..4),
        environment in vec("[A-Z]{1,4}=[^\x00]{0,8}", 0..3),
        (name, memo, folder) in (option::of(text()), text(), "/[^\x00]{0,8}"),
        (labels, tags) in (btree_map(text(), text(), 0..3), btree_map(text(), text(), 0..3)),
        resources in resources(),
        (time_limit, not_before) in (option::of(0.001..3e9), option::of(any::<f64>())),
        array in option::of("[0-9](-[1-9][0-9]{1,2}(:[1-9])?)?(,[1-4][0-9]{9})?(%[1-9])?"),
        (priority, retries, umask) in (any::<i32>(), 0..1000u32, any::<Option<u32>>()),
        flags in any::<[bool; 7]>(),
        (after, nodes) in (vec(any::<u64>(), 0..3), vec(text(), 0..2)),
        output in prop_oneof![Just(json!("kept")), Just(json!("none")), os_text().prop_map(|path| json!({"file": path}))],
        wrapped in option::of(os_text()),
    ) -> Value {
        json!({
            "command": command, "environment": environment, "name": name, "memo": memo, "folder": folder,
            "labels": labels, "tags": tags, "resources": resources, "time_limit": time_limit, "array": array,
            "priority": priority, "retries": retries, "umask": umask, "after": after, "nodes": nodes, "output": output,
            "preemptible": flags[0], "one_stream": flags[1], "attached": flags[2], "job_manager": flags[3],
            "number_tasks": flags[4], "no_requeue": flags[5],
            "terminal": flags[6].then(|| json!({"rows": 24, "columns": 80})),
            "gate": {"not_before": not_before, "conditions": [{"job": 1, "task": umask, "has": "not_succeeded"}]},
            "wraps": wrapped.map(|text| json!({"command": [text], "folder": text, "output": {"file": text}})),
        })
    }
}

prop_compose! {
    fn progress()(
        (state, ending, leader) in (state(), option::of(state()), option::of(state())),
        counts in any::<[u32; 6]>(),
        flags in any::<[bool; 10]>(),
        again in prop::collection::btree_set(task(), 0..4),
        skipped in vec(0..100u32, 0..4),
        stopping in btree_map(any::<u32>(), prop_oneof![Just(TaskAction::Requeue), any::<u8>().prop_map(TaskAction::Signal)], 0..3),
        evictions in any::<BTreeMap<u32, u32>>(),
        (stop, exit_code, reason, usage) in (option::of(action()), any::<Option<i32>>(), reason(), usage()),
        (started_at, ended_at, events, manager) in (option::of(number()), option::of(number()), any::<u64>(), any::<Option<u64>>()),
    ) -> Progress {
        let [next, running, succeeded, failed, cancelled, earlier_attempts] = counts;
        let [held, held_by_admin, is_past_gate, is_gate_hopeless, took_input, is_orphaned, round_flags @ ..] = flags;
        let [has_run, is_broken, restarts_freely, has_lost_a_task] = round_flags;
        Progress {
            state, next, again, stopping, running, succeeded, failed, cancelled, held, held_by_admin, is_past_gate,
            is_gate_hopeless, evictions, took_input, stop, exit_code, reason, started_at, ended_at, usage,
            skipped: skipped.into_iter().map(|position| position..position + 2).collect(),
            round: Round { earlier_attempts, has_run, is_broken, restarts_freely, has_lost_a_task, leader },
            dialogue: Dialogue { events, manager, is_orphaned, ending },
        }
    }
}

prop_compose! {
    fn node()(
        (name, incarnation, version, host) in (text(), text(), text(), text()),
        (fault, only_user, drained) in (option::of(text()), option::of(text()), option::of(text())),
        resources in accepted_resources(),
        labels in btree_map(text(), text(), 0..3),
        enforced in vec(text(), 0..3),
        (withheld_gpus, process_ids, fence, removed, revoked) in any::<(u64, Option<u64>, u64, bool, bool)>(),
    ) -> NodeRow {
        let condition = Condition { resources, withheld_gpus, fault, process_ids, ..Condition::default() };
        NodeRow { name, incarnation, condition, labels, only_user, enforced, version, host, fence, drained, removed, revoked }
    }
}

prop_compose! {
    fn grant()(
        (job, number, node, launches, steps) in (0..1u64 << 48, any::<u16>(), any::<u32>(), any::<u32>(), any::<u32>()),
        tasks in vec((any::<u32>(), task()), 0..3),
        (since, safe_until, evicted, ends_at, recall_by) in any::<(u64, u64, bool, Option<u64>, Option<u64>)>(),
        names in option::of(btree_map(any::<u32>(), text(), 0..3)),
        stopping in btree_map(any::<u32>(), action(), 0..3),
        guest in option::of((any::<u64>(), task(), accepted_resources())),
    ) -> GrantRow {
        let fate = evicted.then_some(ReleaseCause::Evicted);
        GrantRow {
            part: Part { job, number }, node, since, safe_until, evicted, launches, steps,
            fenced: tasks.iter().map(|&(launch, _)| launch).collect(),
            tasks: tasks.into(),
            notes: names.map(|names| Notes { ends_at, recall_by, fate, uncounted: evicted, names, stopping }.into()),
            guest: guest.map(|(host, beside, resources)| Guest { host, beside, resources }.into()),
        }
    }
}

fn outcome() -> impl Strategy<Value = Outcome> {
    use Outcome::*;
    prop_oneof![
        prop::sample::select(vec![
            TimedOut,
            OutOfMemory,
            CutOff,
            Evicted,
            Requeued,
            Deleted,
            Lost
        ]),
        any::<i32>().prop_map(Exited),
        any::<i32>().prop_map(Signalled),
        (any::<i32>(), text()).prop_map(|(code, cause)| Fault { code, cause }),
    ]
}

prop_compose! {
    fn attempt()(
        (task, started, ended, state, outcome, usage) in (task(), number(), number(), state(), outcome(), usage()),
        output in option::of(prop_oneof![
            any::<Vec<u8>>().prop_map(|bytes| KeptOutput::Inline(bytes.into())),
            any::<u64>().prop_map(KeptOutput::File),
        ]),
    ) -> Attempt {
        Attempt { task, node: 0, started, ended, state, outcome, output, usage }
    }
}

prop_compose! {
    fn events()(
        (task, grant, exit_code, flag) in any::<(u32, u64, Option<i32>, bool)>(),
        (name, request, state, reason) in (option::of(text()), text(), state(), reason()),
        resources in accepted_resources(),
        at in 0.0..4e9,
    ) -> Vec<Event> {
        let in_grant = grants::TaskInGrant { task, name: name.clone(), grant };
        vec![
            Event::Granted(grants::Grant {
                id: grant, request: request.clone(), node: request.clone(), resources, ends_at: Some(at), deadline: None,
                returned: flag, tasks: vec![in_grant.clone()],
            }),
            Event::Launched(in_grant.clone()),
            Event::Unstarted(in_grant),
            Event::Exited(grants::Exited {
                task, name, grant, state, exit_code, reason: reason.clone(), started_at: at, ended_at: at * 1.1,
            }),
            Event::Recalled(grants::Recall { request, grants: vec![grant], deadline: at, forced: flag }),
            Event::Released(grants::Released { grant, cause: ReleaseCause::TimeLimit }),
            Event::Ended(grants::Ended { state, reason }),
        ]
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, max_shrink_iters: 200, ..ProptestConfig::default() })]

    #[test]
    fn a_job_that_is_accepted_reads_back(body in submission(), progress in progress()) {
        let job = parse(&body).and_then(|job| intake::check(job, None, &admin(), &Config::default()).ok());
        prop_assume!(job.is_some());
        let intake::NewJob { facts, work, .. } = job.unwrap();
        let scratch = Scratch::with(vec![
            Record::Submitted(1, facts.clone(), work.clone()),
            Record::Progress(1, progress.clone()),
        ]);
        assert_same(&scratch.store.work(1).unwrap(), &(&facts, &work));
        assert_same(&wait(scratch.readers.job(1)), &(1, &facts, &progress));
    }

    #[test]
    fn lines_read_back(lines in vec("[^\x00\r\n]{1,40000}", 1..5)) {
        let parts = Lines::in_parts(lines.iter().map(String::as_str));
        let scratch = Scratch::with(parts.into_iter().map(|part| Record::Lines(7, part)).collect());
        let mut bookmark = Bookmark::default();
        for (number, line) in (1..).zip(&lines) {
            prop_assert_eq!(&bookmark.line(7, number, &scratch.store).unwrap(), line);
        }
    }

    #[test]
    fn a_request_that_is_accepted_reads_back_with_its_events(
        (name, resources, labels) in (text(), resources(), btree_map(text(), text(), 0..3)),
        time_limit in option::of(0.001..3e9),
        events in events(),
    ) {
        let body = json!({"count": 2, "resources": resources, "labels": labels, "time_limit": time_limit, "nodes": [name]});
        let row = parse(&body).and_then(|request| intake::check_request(name, request, &Config::default()).ok());
        prop_assume!(row.is_some());
        let mut records = vec![Record::Request(Part { job: 1, number: 3 }, row.clone())];
        records.extend((1..).zip(&events).map(|(number, event)| Record::Event(1, number, event.clone())));
        let scratch = Scratch::with(records);
        assert_same(&scratch.store.requests(1).unwrap().remove(0).1.ok(), &row);
        assert_same(&wait(scratch.readers.events(1, 0)), &events);
    }

    #[test]
    fn nodes_grants_and_attempts_read_back(node in node(), grant in grant(), attempt in attempt()) {
        let scratch = Scratch::with(vec![
            Record::Node(0, node.clone()),
            Record::Grant(5, grant.clone()),
            Record::Attempt(1, attempt.clone(), [1000, 1 << 40, 0]),
        ]);
        assert_same(&scratch.store.nodes().unwrap().remove(0).unwrap(), &node);
        assert_same(&scratch.store.grants().unwrap(), &[(5, grant)]);
        let attempts = wait(scratch.readers.attempts(1, TaskId::from((0, 0)), u32::MAX, 10));
        assert_same(&attempts, &[(&attempt, &node.name)]);
        let spans = ledger::unposted(&scratch.store.connection).unwrap();
        prop_assert_eq!((spans[0].started, spans[0].cpu_seconds), (attempt.started, attempt.usage.cpu_seconds));
    }

    #[test]
    fn the_clusters_own_records_read_back(
        (user, group, words) in (text(), text(), text()),
        (at, next_job, next_grant) in (number(), number(), number()),
        (seconds, rate) in (0.0..4e9, 0.0..1.0),
        digest in any::<[u8; 32]>(),
    ) {
        let token = Token {
            id: words.clone(), kind: TokenKind::User, user: Some(user.clone()), node: None, issued_by: user.clone(),
            issued_at: seconds, expires_at: Some(seconds + rate),
        };
        let past = PastUse { group: group.clone(), of: UseOf::User(user.clone()), seconds, at, rate };
        let waited = WaitRow {
            since: at, lapses: 2, outlasted_before: next_grant, reserved: vec![(3, 2)],
            reserved_since: at, not_before: 0,
        };
        let reading = Reading {
            at,
            groups: [(group.clone(), [(words.clone(), [seconds, rate, 0.0])].into())].into(),
            users: [((group.clone(), user.clone()), [(words.clone(), [seconds])].into())].into(),
        };
        let Scratch { store, readers, _home } = Scratch::with(vec![
            Record::Term(at),
            Record::Group(group.clone()),
            Record::Use(past.clone()),
            Record::Wait(Part { job: 1, number: 3 }, Some(waited.clone())),
            Record::Reading(reading.clone()),
            Record::Token(words.clone(), Some(token.clone())),
            Record::Reply(user.clone(), Reply { digest, at, json: words.clone() }),
            Record::Audit { at, user: user.clone(), action: words.clone() },
            Record::Counters(Counters { next_job, next_grant }),
        ]);
        prop_assert_eq!(store.standing().unwrap().term, at);
        prop_assert_eq!(store.counters().unwrap(), Counters { next_job, next_grant });
        prop_assert_eq!(store.groups().unwrap(), [group].into());
        assert_same(&store.past_use().unwrap(), &[past]);
        assert_same(&store.waits().unwrap().remove(0).1.unwrap(), &waited);
        assert_same(&store.last_reading().unwrap(), &reading);
        assert_same(&store.tokens().unwrap(), &[(&words, Ok::<_, ()>(token))]);
        let reply = store.reply(&user).unwrap().unwrap();
        prop_assert_eq!((reply.digest, &reply.json), (digest, &words));
        let entry = wait(readers.audit(0)).remove(0);
        prop_assert_eq!((entry.user, entry.action), (user, words));
    }
}
