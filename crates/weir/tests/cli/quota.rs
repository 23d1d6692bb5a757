use serde_json::Value;

use crate::harness::*;

fn inline(amounts: &Value) -> String {
    let entries: Vec<_> = amounts
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, amount)| format!("{name} = {amount}"))
        .collect();
    format!("{{ {} }}", entries.join(", "))
}

fn cpu_quotas(lab: &Lab, file: impl AsRef<[u8]>) -> Vec<f64> {
    lab.write("quota.toml", file);
    lab.json("quota quota.toml")
        .as_array()
        .unwrap()
        .iter()
        .map(|group| group["quota"]["cpu"].as_f64().unwrap())
        .collect()
}

#[test]
fn the_example_gives_the_same_quotas_however_it_was_saved() {
    let lab = Lab::new();
    let clean = std::fs::read_to_string(repository().join("examples/quota.toml")).unwrap();
    let utf16: Vec<u8> = format!("\u{feff}{clean}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for file in [
        clean.replace("cpu", "CPU").into(),
        windows.into(),
        utf16,
        clean.into(),
    ] {
        assert_eq!(cpu_quotas(&lab, file), [10.0, 30.0, 30.0, 30.0]);
    }
    assert!(!lab.path("home").exists());
}

#[test]
fn extreme_weights_and_demands_are_exact() {
    let lab = Lab::new();
    let weights = "capacity.cpu = 200
        groups.H = { weight = 50_000_000, max.cpu = 40, demand.cpu = 500 }
        groups.L = { max.cpu = 1000, demand.cpu = 500 }";
    assert_eq!(cpu_quotas(&lab, weights), [40.0, 160.0]);
    let demands = ["a", "b", "c"]
        .map(|name| format!("groups.{name}.demand.cpu = 1_000_000_000_000\n"))
        .concat();
    let mut quotas = cpu_quotas(&lab, demands + "capacity.cpu = 200");
    quotas.sort_by(f64::total_cmp);
    assert_eq!(quotas, [66.666, 66.667, 66.667]);
}

#[test]
fn the_published_cases_of_other_schedulers_hold() {
    let Some(path) = shared("quota-cases.json") else {
        return;
    };
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(cases.len(), 47);
    let lab = Lab::new();
    for case in cases {
        let mut file = format!("capacity = {}\n", inline(&case["capacity"]));
        for group in case["groups"].as_array().unwrap() {
            file += &format!("[groups.{}]\n", group["name"]);
            for (key, value) in group
                .as_object()
                .unwrap()
                .iter()
                .filter(|(key, _)| *key != "name")
            {
                file += &format!(
                    "{key} = {}\n",
                    if value.is_object() {
                        inline(value)
                    } else {
                        value.to_string()
                    }
                );
            }
        }
        lab.write("case.toml", file);
        let groups = lab.json("quota case.toml");
        for (name, expected) in case["expect"].as_object().unwrap() {
            let group = groups
                .as_array()
                .unwrap()
                .iter()
                .find(|group| group["name"] == *name)
                .unwrap();
            for (resource, expected) in expected.as_object().unwrap() {
                let error =
                    (group["quota"][resource].as_f64().unwrap() - expected.as_f64().unwrap()).abs();
                assert!(
                    error <= case["tolerance"].as_f64().unwrap() + 1e-9,
                    "{}: {group}",
                    case["name"]
                );
            }
        }
    }
}
