//! What a pod asks for and a node offers, as Kubernetes counts it and in Weir's names and units.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use weir_protocol::Resources;
use weir_protocol::units::{GPU, MEM};

/// The extended resources that Weir counts as GPUs.
pub const GPU_NAMES: [&str; 2] = ["nvidia.com/gpu", "amd.com/gpu"];
/// More than any node has, and little enough to add up and to multiply by a gang's size.
const MAX_AMOUNT: u128 = 1 << 48;
const MIB: u128 = 1 << 20;

/// In thousandths, by Kubernetes' names.
type Amounts = BTreeMap<String, u128>;

/// The powers of two and of ten that a quantity's suffix stands for.
fn exponents(suffix: &str) -> (i32, i32) {
    if let Some(Ok(exponent)) = suffix.strip_prefix(['e', 'E']).map(str::parse::<i32>) {
        return (0, exponent.clamp(-99, 99));
    }
    // In each list of prefixes, a space stands for none.
    let prefix = suffix.get(..1).unwrap_or(" ");
    if suffix.ends_with('i') {
        let steps = " KMGTPE".find(prefix).unwrap_or(0) as i32;
        (10 * steps, 0)
    } else {
        let steps = "num kMGTPE"
            .find(prefix)
            .map_or(0, |index| index as i32 - 3);
        (0, 3 * steps)
    }
}

/// The quantity in thousandths, rounded up. The API server has checked its form.
fn thousandths(Quantity(text): &Quantity) -> u128 {
    let suffix_start = text.find(|c: char| c.is_ascii_alphabetic());
    let (number, suffix) = text.split_at(suffix_start.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (twos, tens) = exponents(suffix);
    let digits: u128 = format!("{whole}{fraction}").parse().unwrap_or(0);
    let scaled = digits.saturating_mul(1 << twos);
    let tens = tens + 3 - fraction.len() as i32;
    let power = 10u128.saturating_pow(tens.unsigned_abs());
    let amount = if tens < 0 {
        scaled.div_ceil(power)
    } else {
        scaled.saturating_mul(power)
    };
    amount.min(u64::MAX.into())
}

fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> Amounts {
    list.into_iter()
        .flatten()
        .map(|(name, quantity)| (name.clone(), thousandths(quantity)))
        .collect()
}

fn merge(mut into: Amounts, other: &Amounts, join: fn(u128, u128) -> u128) -> Amounts {
    for (name, &amount) in other {
        let own = into.entry(name.clone()).or_default();
        *own = join(*own, amount);
    }
    into
}

/// `round` divides, up for what is asked and down for what is offered.
fn to_resources(amounts: Amounts, round: fn(u128, u128) -> u128) -> Resources {
    let mut resources = BTreeMap::new();
    for (name, amount) in amounts.into_iter().filter(|&(_, amount)| amount > 0) {
        let (name, amount) = match name.as_str() {
            "memory" => (MEM.into(), round(amount, 1000)),
            gpu if GPU_NAMES.contains(&gpu) => (GPU.into(), amount),
            bytes if bytes == "ephemeral-storage" || bytes.starts_with("hugepages-") => {
                (name.to_lowercase(), round(amount, MIB))
            }
            _ => (
                name.to_lowercase().chars().take(250).collect::<String>(),
                amount,
            ),
        };
        *resources.entry(name).or_default() += amount.min(MAX_AMOUNT) as u64;
    }
    Resources(resources)
}

pub fn offered(allocatable: Option<&BTreeMap<String, Quantity>>) -> Resources {
    to_resources(amounts(allocatable), |amount, by| amount / by)
}

/// The pod's effective requests, and the kinds of GPU that it names, as nodes differ in those.
pub fn requested(spec: &PodSpec, status: &PodStatus) -> (Resources, Vec<&'static str>) {
    let sum = |a, b| a + b;
    let max = u128::max;
    let requests_in = |resources: Option<&ResourceRequirements>| {
        amounts(resources.and_then(|resources| resources.requests.as_ref()))
    };
    let statuses = [&status.container_statuses, &status.init_container_statuses]
        .into_iter()
        .flatten()
        .flatten();
    let mut conditions = status.conditions.iter().flatten();
    let is_infeasible = conditions.any(|condition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    });
    // A container that is being resized has the larger amount until that is done, unless it never
    // can be.
    let of_container = |container: &Container| {
        let actual = statuses
            .clone()
            .find(|status| status.name == container.name)
            .and_then(|status| status.resources.as_ref());
        merge(
            requests_in(container.resources.as_ref().filter(|_| !is_infeasible)),
            &requests_in(actual),
            max,
        )
    };
    // Each init container runs alone, but for the sidecars that started before it.
    let mut sidecars = Amounts::new();
    let mut starting = Amounts::new();
    for container in spec.init_containers.iter().flatten() {
        let with_it = merge(sidecars.clone(), &of_container(container), sum);
        starting = merge(starting, &with_it, max);
        if container.restart_policy.as_deref() == Some("Always") {
            sidecars = with_it;
        }
    }
    let mut running = sidecars;
    for container in &spec.containers {
        running = merge(running, &of_container(container), sum);
    }
    let mut all = merge(running, &starting, max);
    // Requests of the pod as a whole take the place of its containers'.
    all.extend(requests_in(spec.resources.as_ref()));
    all = merge(all, &amounts(spec.overhead.as_ref()), sum);
    all.insert("pods".into(), 1000);
    let gpus = GPU_NAMES
        .into_iter()
        .filter(|&name| all.get(name).is_some_and(|&count| count > 0))
        .collect();
    (to_resources(all, u128::div_ceil), gpus)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_have_kubernetes_units() {
        let cases = [
            ("250m", 250),
            ("0.1", 100),
            ("2", 2000),
            ("1500u", 2),
            ("1n", 1),
            ("1k", 1_000_000),
            ("1.5Ki", 1_536_000),
            ("129e6", 129_000_000_000),
            ("129M", 129_000_000_000),
            ("1E-3", 1),
            ("1Gi", 1000 << 30),
            ("1E", u64::MAX),
        ];
        for (text, expected) in cases {
            assert_eq!(
                thousandths(&Quantity(text.into())),
                expected.into(),
                "{text}"
            );
        }
    }

    #[test]
    fn a_request_counts_init_containers_sidecars_and_overhead() {
        let asks =
            |cpu: &str, memory: &str| json!({ "requests": { "cpu": cpu, "memory": memory } });
        let mut pod = json!({ "spec": {
            "initContainers": [
                { "name": "first", "resources": asks("3", "1Mi") },
                { "name": "sidecar", "restartPolicy": "Always", "resources": asks("1", "1Gi") },
                { "name": "second", "resources": asks("2500m", "1Mi") },
            ],
            "containers": [
                { "name": "a", "resources": asks("1", "2Gi") },
                { "name": "b", "resources": {
                    "requests": { "nvidia.com/gpu": "2", "example.org/Dongle": "1" },
                } },
            ],
            "overhead": { "cpu": "100m" },
        } });
        let read = |pod: &serde_json::Value| {
            let pod: crate::objects::Pod = serde_json::from_value(pod.clone()).unwrap();
            serde_json::to_value(requested(&pod.spec.rest, &pod.status).0).unwrap()
        };
        assert_eq!(
            read(&pod),
            json!({ "cpu": 3.6, "mem": 3u64 << 30, "gpu": 2, "example.org/dongle": 1, "pods": 1 })
        );
        let mut resized = pod.clone();
        resized["status"] = json!({
            "conditions": [
                { "type": "PodResizePending", "status": "True", "reason": "Infeasible" },
            ],
            "containerStatuses": [{ "name": "a", "resources": asks("1", "1Gi") }],
        });
        assert_eq!(read(&resized)["cpu"], 1.1);
        pod["spec"]["resources"] = json!({ "requests": { "cpu": "8" } });
        assert_eq!(read(&pod)["cpu"], 8.1);
    }
}
