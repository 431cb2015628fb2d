//! The annotations that give the pod its network interfaces and the sidecar its devices.

use std::collections::HashSet;

use serde::Deserialize;

use super::pod::Pod;
use super::report::Findings;
use super::{Severity, Surroundings};
use crate::error::shown;
use crate::stack::{CONTROL_NIC, DEFAULT_NETWORK, annotation};
use crate::yaml::{self, Field};

/// A device takes three values, and a sidecar a dozen devices.
const MAX_DEVICE_VALUES: usize = 1000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Interface {
    interface_name: String,
    network: String,
}

pub(super) fn check(pod: &Pod<'_, '_>, file: &Surroundings<'_>, findings: &mut Findings<'_>) {
    if let Some(field) =
        require(pod, annotation::DEFAULT_INTERFACE, &format!("`{CONTROL_NIC}`"), findings)
    {
        findings.expect(Severity::Error, &field, "the default interface", CONTROL_NIC);
    }
    check_interfaces(pod, file, findings);
    check_devices(pod, findings);
}

/// The annotation if it is text. Otherwise it is reported here, or as a fault of structure.
fn require<'a>(
    pod: &Pod<'_, 'a>,
    key: &str,
    value: &str,
    findings: &mut Findings<'_>,
) -> Option<Field<'a>> {
    let field = pod.template.annotations().get(key);
    let outer = pod.template.object.at("metadata.annotations").get(key);
    if !field.has_value() && outer.has_value() {
        let cause = format!(
            "the annotation {} is on the outer object, and never reaches the pods",
            shown(key)
        );
        findings.error(&outer, cause, format!("move it to `{}`", pod.template.annotations().path));
    } else if !field.has_value() {
        findings.error(
            &field,
            format!("the annotation {} is missing", shown(key)),
            format!("set it to {value}"),
        );
    }
    field.is_string().then_some(field)
}

fn check_interfaces(pod: &Pod<'_, '_>, file: &Surroundings<'_>, findings: &mut Findings<'_>) {
    let entry = |name: &str, network: &str| {
        format!(r#"{{"interfaceName":"{name}","network":"{network}"}}"#)
    };
    let entries: Vec<_> =
        pod.facts.interfaces().map(|(name, network)| entry(&name, &network)).collect();
    let whole = format!("the string `[{}]`", entries.join(","));
    let Some(field) = require(pod, annotation::INTERFACES, &whole, findings) else { return };
    let given: Vec<Interface> = match serde_json::from_str(field.text().unwrap_or_default()) {
        Ok(given) => given,
        Err(error) => {
            let cause = format!(
                "the interface list is not the JSON that GKE expects: {error} of the value"
            );
            return findings.error(&field, cause, format!("set it to {whole}"));
        }
    };
    if given.len() > entries.len() {
        let (count, machine) = (given.len(), pod.facts.machine_type);
        let cause = format!("{count} interfaces are listed, but {machine} has {}", entries.len());
        findings.error(&field, cause, format!("set it to {whole}"));
    }
    let mut used = HashSet::new();
    for (name, usual) in pod.facts.interfaces() {
        let Some(Interface { network, .. }) =
            given.iter().find(|given| given.interface_name == name)
        else {
            findings.error(
                &field,
                format!("the interface `{name}` is missing"),
                format!("add `{}`", entry(&name, &usual)),
            );
            continue;
        };
        let (joins, fix) = (format!("`{name}` joins {}", shown(network)), format!("use `{usual}`"));
        if !used.insert(network) {
            findings.error(&field, format!("{joins}, as another interface does"), fix);
        } else if (name == CONTROL_NIC) != (network == DEFAULT_NETWORK) {
            findings.error(
                &field,
                format!("{joins}, but `{DEFAULT_NETWORK}` is the network of `{CONTROL_NIC}` alone"),
                fix,
            );
        } else if *network != usual && file.find("Network", network).is_none() {
            let cause = format!("{joins}, which this file does not define");
            findings.warn(
                &field,
                cause,
                format!("{fix}, or make sure that the cluster has that Network"),
            );
        }
    }
}

fn check_devices(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let named = pod.sidecar.as_ref().and_then(|sidecar| sidecar.get("name").text());
    let key = format!("{}{}", annotation::DEVICES, named.unwrap_or(pod.facts.sidecar.name));
    let annotations = pod.template.annotations();
    if !annotations.get(&key).exists()
        && let Some((_, other)) =
            annotations.entries().find(|(key, _)| key.starts_with(annotation::DEVICES))
    {
        let cause =
            "the device annotation does not name the sidecar, which will silently get no devices";
        return findings.error(&other, cause, format!("call it {}", shown(&key)));
    }
    let lines =
        |paths: Vec<String>| format!("a line `- path: DEVICE` for each of {}", paths.join(", "));
    let whole = format!("a string with {}", lines(pod.facts.devices().collect()));
    let Some(field) = require(pod, &key, &whole, findings) else { return };
    let documents = match yaml::read(field.text().unwrap_or_default(), MAX_DEVICE_VALUES) {
        Ok(documents) => documents,
        Err(error) => {
            let cause = format!(
                "the device list is not YAML: {} at line {} of the value",
                error.cause, error.line
            );
            return findings.error(&field, cause, format!("set it to {whole}"));
        }
    };
    let items = documents.iter().take(1).flat_map(|list| Field::root(list).items());
    let given: Vec<_> = items.filter_map(|item| item.get("path").text()).collect();
    let missing: Vec<_> =
        pod.facts.devices().filter(|path| !given.contains(&path.as_str())).collect();
    if !missing.is_empty() {
        findings.error(
            &field,
            "the sidecar lacks some of its devices",
            format!("add {}", lines(missing)),
        );
    }
    if let Some(extra) = given.iter().find(|&&given| pod.facts.devices().all(|path| path != given))
    {
        let cause = format!(
            "the sidecar does not need {}, and cannot start if the node lacks it",
            shown(extra)
        );
        findings.warn(&field, cause, "remove it");
    }
}
