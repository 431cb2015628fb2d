//! The `Network` and `GKENetworkParamSet` objects behind a pod's interfaces.

use super::report::{Findings, described};
use super::{Severity, Surroundings};
use crate::stack::{DEFAULT_NETWORK, NETWORK_GROUP};
use crate::yaml::Field;

/// Checks the object if it is a network object, and says whether it was.
pub(super) fn check<'a>(
    object: &Field<'a>,
    file: &Surroundings<'a>,
    findings: &mut Findings<'_>,
) -> bool {
    let in_group =
        object.get("apiVersion").text().is_some_and(|version| version.starts_with(NETWORK_GROUP));
    let spec = object.get("spec");
    match object.get("kind").text() {
        _ if !in_group || object.at("metadata.name").is(DEFAULT_NETWORK) => return false,
        Some("Network") => check_network(&spec, file, findings),
        Some("GKENetworkParamSet") => check_parameters(&spec, findings),
        _ => return false,
    }
    true
}

fn check_network<'a>(spec: &Field<'a>, file: &Surroundings<'a>, findings: &mut Findings<'_>) {
    let reference = spec.get("parametersRef");
    findings.expect(Severity::Error, &spec.get("type"), "the network's type", "Device");
    findings.expect(
        Severity::Error,
        &reference.get("group"),
        "the parameters' group",
        NETWORK_GROUP,
    );
    findings.expect(
        Severity::Error,
        &reference.get("kind"),
        "the parameters' kind",
        "GKENetworkParamSet",
    );
    if reference.get("namespace").has_value() {
        findings.error(
            &reference.get("namespace"),
            "a GKENetworkParamSet has no namespace",
            "remove it",
        );
    }
    let name = reference.get("name");
    match name.text() {
        None => {
            findings.error(&name, "the network names no parameters", "name its GKENetworkParamSet")
        }
        Some(text) if file.find("GKENetworkParamSet", text).is_none() => {
            let cause = format!("the GKENetworkParamSet {} is not in this file", described(&name));
            findings.warn(&name, cause, "make sure that the cluster has it");
        }
        Some(_) => {}
    }
}

fn check_parameters(spec: &Field<'_>, findings: &mut Findings<'_>) {
    findings.expect(Severity::Error, &spec.get("deviceMode"), "the device mode", "NetDevice");
    for (key, what) in [("vpc", "VPC"), ("vpcSubnet", "subnet")] {
        if spec.get(key).text().is_none_or(str::is_empty) {
            findings.error(
                &spec.get(key),
                format!("`{key}` is not set"),
                format!("name this interface's own {what}"),
            );
        }
    }
    for key in
        ["networkAttachment", "podIPv4Ranges"].into_iter().filter(|key| spec.get(key).has_value())
    {
        findings.error(
            &spec.get(key),
            format!("`{key}` does not go with a passed-through interface"),
            "remove it",
        );
    }
}
