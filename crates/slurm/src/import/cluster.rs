//! slurm.conf. A node says itself what it offers, so nodes and partitions become options of `weir agent`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;

use super::{comment, quoted};
use crate::job::directives::words;
use crate::job::sites::{DEFAULT_PARTITION, PARTITION_LABEL, YES};
use crate::values::{self, hosts, time};

type Settings = BTreeMap<String, String>;

/// Of a partition. Weir's have no limits, and no bounds on who may use them.
const NOT_CARRIED: [&str; 9] = [
    "allowaccounts",
    "allowgroups",
    "defaulttime",
    "defmempercpu",
    "defmempernode",
    "denyaccounts",
    "maxnodes",
    "maxtime",
    "prioritytier",
];

#[derive(Default)]
pub struct Cluster {
    settings: Settings,
    /// What `NodeName=DEFAULT` and `PartitionName=DEFAULT` have set.
    defaults: [Settings; 2],
    nodes: Vec<(String, Settings)>,
    /// Each with its nodes, or `None` for all.
    partitions: Vec<(String, Option<BTreeSet<String>>, Settings)>,
    sets: BTreeMap<String, Vec<String>>,
}

impl Cluster {
    pub fn take(&mut self, line: &str) -> Result<(), String> {
        let joined = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        let pair = |word: &OsString| {
            let word = word.to_string_lossy();
            word.split_once('=')
                .map(|(key, value)| (key.to_lowercase(), value.to_owned()))
                .ok_or(format!("`{word}` is not Key=Value"))
        };
        let pairs = words(joined.as_bytes())
            .ok_or("a quote is not closed")?
            .iter()
            .map(pair)
            .collect::<Result<Vec<_>, _>>()?;
        let expand =
            |list: &str| hosts::expand(list).ok_or(format!("`{list}` is not a list of hosts"));
        let Some(((kind, name), rest)) = pairs.split_first() else {
            return Ok(());
        };
        let mut settings = self.defaults[usize::from(kind == "partitionname")].clone();
        settings.extend(rest.iter().cloned());
        match kind.as_str() {
            "nodename" | "partitionname" if name.eq_ignore_ascii_case("default") => {
                self.defaults[usize::from(kind == "partitionname")] = settings
            }
            "nodename" => {
                offers(&settings)?;
                self.nodes.extend(
                    expand(name)?
                        .into_iter()
                        .map(|node| (node, settings.clone())),
                );
            }
            "nodeset" => {
                let has_feature = |own: &Settings| {
                    settings
                        .get("feature")
                        .is_some_and(|wanted| features(own).any(|feature| feature == wanted))
                };
                let featured = self
                    .nodes
                    .iter()
                    .filter(|(_, own)| has_feature(own))
                    .map(|(node, _)| node.clone());
                self.sets.insert(
                    name.clone(),
                    expand(settings.get("nodes").map_or("", String::as_str))?
                        .into_iter()
                        .chain(featured)
                        .collect(),
                );
            }
            "partitionname" => {
                let list = settings.get("nodes").map_or("", String::as_str);
                let members = expand(list)?
                    .into_iter()
                    .flat_map(|item| self.sets.get(&item).cloned().unwrap_or(vec![item]))
                    .collect();
                self.partitions.push((
                    name.clone(),
                    (!list.eq_ignore_ascii_case("all")).then_some(members),
                    settings,
                ));
            }
            _ => self.settings.extend(pairs),
        }
        Ok(())
    }

    pub fn to_toml(&self) -> String {
        let mut text = String::new();
        let mut alike = Vec::<(Vec<&String>, String)>::new();
        for (node, settings) in &self.nodes {
            let within = self.partitions.iter().filter(|(_, members, _)| {
                members
                    .as_ref()
                    .is_none_or(|members| members.contains(node))
            });
            let labels = within.flat_map(|(name, ..)| {
                ["--label".into(), format!("{PARTITION_LABEL}.{name}={YES}")]
            });
            let options: Vec<_> = offers(settings)
                .unwrap_or_default()
                .into_iter()
                .chain(labels)
                .collect();
            let options = shlex::try_join(options.iter().map(String::as_str)).unwrap_or_default();
            match alike.iter_mut().find(|(_, own)| *own == options) {
                Some((nodes, _)) => nodes.push(node),
                None => alike.push((vec![node], options)),
            }
        }
        for (nodes, options) in alike {
            text += &(comment(&format!("On {}:", hosts::compress(&nodes)))
                + &comment(&format!("  weir agent --join TOKEN {options}")));
        }
        for (name, _, settings) in &self.partitions {
            if name != DEFAULT_PARTITION
                && settings
                    .get("default")
                    .is_some_and(|value| value.eq_ignore_ascii_case(YES))
            {
                text += &comment(&format!(
                    "A job that names no partition may use any node. To keep `{name}` as the default, set SBATCH_PARTITION, SALLOC_PARTITION and SLURM_PARTITION to it."
                ));
            }
            let lost: Vec<_> = NOT_CARRIED
                .iter()
                .filter_map(|&key| Some(format!("{key}={}", settings.get(key)?)))
                .collect();
            text += &if lost.is_empty() {
                String::new()
            } else {
                comment(&format!(
                    "Not carried over, of partition {name}: {}",
                    lost.join(" ")
                ))
            };
        }
        let setting = |key: &str| self.settings.get(key).map(String::as_str);
        let policy = [
            (
                "grace",
                setting("killwait")
                    .and_then(|seconds| seconds.parse::<u16>().ok())
                    .map(|seconds| format!("{seconds}s")),
            ),
            (
                "half_life",
                setting("prioritydecayhalflife")
                    .and_then(time::limit)
                    .filter(|&seconds| seconds > 0)
                    .map(|seconds| format!("{}m", seconds / 60)),
            ),
            (
                "default_mem",
                setting("defmempernode")
                    .or(setting("defmempercpu"))
                    .and_then(values::mebibytes)
                    .map(|size| format!("{size}M")),
            ),
        ];
        let policy: String = policy
            .into_iter()
            .filter_map(|(key, value)| Some(format!("{key} = {}\n", quoted(&value?))))
            .collect();
        if policy.is_empty() {
            text
        } else {
            format!("{text}\n[policy]\n{policy}")
        }
    }
}

fn features(settings: &Settings) -> impl Iterator<Item = &str> {
    settings
        .get("features")
        .or(settings.get("feature"))
        .into_iter()
        .flat_map(|list| list.split(','))
        .filter(|feature| !feature.is_empty())
}

fn offers(settings: &Settings) -> Result<Vec<String>, String> {
    let number = |key: &str| {
        settings
            .get(key)
            .map(|text| {
                text.parse::<u32>()
                    .map(u64::from)
                    .map_err(|_| format!("`{text}` is not a number, for {key}"))
            })
            .transpose()
    };
    let factors = [
        "boards",
        "sockets",
        "socketsperboard",
        "corespersocket",
        "threadspercore",
    ]
    .map(number)
    .into_iter()
    .collect::<Result<Vec<_>, _>>()?;
    let cpus = number("cpus")?
        .or(number("procs")?)
        .or(factors.into_iter().flatten().reduce(u64::saturating_mul));
    let mut options: Vec<_> = cpus
        .map(|count| ("--cpus", count.to_string()))
        .into_iter()
        .collect();
    options.extend(number("realmemory")?.map(|size| ("--mem", format!("{size}M"))));
    let mut amounts = BTreeMap::<_, u64>::new();
    for item in settings
        .get("gres")
        .into_iter()
        .flat_map(|list| list.split(','))
        .filter(|item| !item.is_empty())
    {
        let gres = values::gres(item).ok_or(format!(
            "`{item}` is not a generic resource that Weir can count"
        ))?;
        options.extend(
            gres.kind
                .map(|kind| ("--label", format!("{}={kind}", gres.name)))
                .filter(|_| !amounts.contains_key(&gres.name)),
        );
        *amounts.entry(gres.name).or_default() += u64::from(gres.count);
    }
    options.extend(amounts.into_iter().map(|(name, count)| {
        if name == "gpu" {
            ("--gpus", count.to_string())
        } else {
            ("--resource", format!("{name}={count}"))
        }
    }));
    options.extend(features(settings).map(|feature| ("--label", format!("{feature}={YES}"))));
    Ok(options
        .into_iter()
        .flat_map(|(option, value)| [option.into(), value])
        .collect())
}
