//! What the pod asks of its node, and whether Autopilot will grant it.

use super::Severity;
use super::pod::{Pod, capabilities, containers, gpu_limit, is_privileged};
use super::report::{Findings, described};
use crate::error::shown;
use crate::stack::{DRIVER_VERSION, GPU_RESOURCE, GPUS_PER_NODE, selector};

/// What Autopilot admits on a cluster with the workload policy `allow-net-admin`.
const ADMITTED_CAPABILITIES: [&str; 16] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_ADMIN",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
    "SYS_PTRACE",
];

/// For what Autopilot refuses by default, yet lets some of Google's own manifests do.
pub(super) const ADMISSION_FIX: &str =
    "remove it, or see whether `kubectl apply --dry-run=server` admits the pod";

pub(super) fn check(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    check_selector(pod, findings);
    check_gpus(pod, findings);
    check_admission(pod, findings);
}

fn check_selector(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let label = |key| pod.template.node_label(key);
    let machine =
        label(selector::MACHINE).exists().then_some((selector::MACHINE, pod.facts.machine_type));
    let wanted =
        [(selector::ACCELERATOR, pod.facts.accelerator), (selector::DRIVER, DRIVER_VERSION)];
    for (key, value) in wanted.into_iter().chain(machine) {
        findings.expect(Severity::Error, &label(key), &format!("the node selector `{key}`"), value);
    }
    for (key, feature) in selector::EXCLUDED {
        if label(key).exists() && !label(key).is("false") {
            let cause = format!("GPUDirect cannot be combined with {feature}");
            findings.error(&label(key), cause, "remove this node selector");
        }
    }
    let group = label(selector::PLACEMENT_GROUP);
    if group.exists() {
        let cause = "Google does not confirm that a placement group works together with GPUDirect";
        findings.warn(
            &group,
            cause,
            format!("if no node comes up, select a `{}` instead", selector::ZONE),
        );
    }
}

fn check_gpus(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let fix = format!("give the workload the limit `{GPU_RESOURCE}: {GPUS_PER_NODE}`");
    match pod.workload.as_ref().map(gpu_limit) {
        None => findings.error(
            &pod.template.spec.get("containers"),
            "there is no workload container",
            fix,
        ),
        Some(limit) if limit.number() != Some(GPUS_PER_NODE) => {
            let cause = format!(
                "the GPU limit is {}, but the pod must take its whole node",
                described(&limit)
            );
            findings.error(&limit, cause, fix);
        }
        Some(_) => {}
    }
    let limits =
        containers(&pod.template.spec).filter(|container| container.path.contains(".containers["));
    for limit in limits
        .map(|container| gpu_limit(&container))
        .filter(|limit| limit.number() > Some(0))
        .skip(1)
    {
        findings.error(
            &limit,
            "a second container asks for GPUs",
            "leave them all to the workload",
        );
    }
}

fn check_admission(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let spec = &pod.template.spec;
    for key in
        ["hostNetwork", "hostPID", "hostIPC"].into_iter().filter(|key| spec.get(key).is_true())
    {
        findings.warn(
            &spec.get(key),
            format!("Autopilot refuses `{key}` by default"),
            ADMISSION_FIX,
        );
    }
    for container in containers(spec) {
        if is_privileged(&container) {
            let cause = "Autopilot refuses privileged containers by default";
            findings.warn(&container.at("securityContext.privileged"), cause, ADMISSION_FIX);
        }
        for (name, field) in
            capabilities(&container).filter(|(name, _)| !ADMITTED_CAPABILITIES.contains(name))
        {
            findings.error(
                &field,
                format!("Autopilot refuses the capability {}", shown(name)),
                "remove it",
            );
        }
    }
}
