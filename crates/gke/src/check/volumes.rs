//! Volumes and mounts. Their names vary, so they are matched by source and by mount path.

use std::collections::HashMap;

use super::node::ADMISSION_FIX;
use super::pod::{Pod, containers, is_privileged};
use super::report::Findings;
use crate::error::shown;
use crate::stack::{LIBRARY_DIR, SHARED_MEMORY, Volume};
use crate::yaml::Field;

/// The only host paths that Autopilot admits from anyone.
const HOST_LOGS: &str = "/var/log/";

/// A pod's volumes by name.
struct Declared<'a>(HashMap<&'a str, Field<'a>>);

struct Mount<'a> {
    field: Field<'a>,
    path: &'a str,
    name: &'a str,
    volume: Option<Field<'a>>,
}

impl<'a> Declared<'a> {
    fn mounts(&self, container: &Field<'a>) -> impl Iterator<Item = Mount<'a>> {
        container.get("volumeMounts").items().filter_map(|field| {
            let (name, path) = (field.get("name").text()?, field.get("mountPath").text()?);
            Some(Mount {
                path: path.trim_end_matches('/'),
                name,
                volume: self.0.get(name).cloned(),
                field,
            })
        })
    }

    /// The mount that decides what a container sees at `path`.
    fn covering(&self, container: &Field<'a>, path: &str) -> Option<Mount<'a>> {
        self.mounts(container)
            .filter(|mount| below(mount.path, path).is_some())
            .max_by_key(|mount| mount.path.len())
    }
}

impl Mount<'_> {
    /// The node's path that the container sees at `path`, for a mount of a host path.
    fn host_path_at(&self, path: &str) -> Option<String> {
        let root = host_path(self.volume.as_ref()?)?;
        let sub_path = self.field.get("subPath").text().unwrap_or_default().trim_matches('/');
        let separator = if sub_path.is_empty() { "" } else { "/" };
        Some(format!("{root}{separator}{sub_path}{}", below(self.path, path)?))
    }
}

fn host_path<'a>(volume: &Field<'a>) -> Option<&'a str> {
    Some(volume.at("hostPath.path").text()?.trim_end_matches('/'))
}

/// The rest of `path`, if it is `folder` or lies in it.
fn below<'p>(folder: &str, path: &'p str) -> Option<&'p str> {
    path.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(super) fn check(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let template = pod.template;
    let volumes = template.spec.get("volumes");
    let claims = template.object.at("spec.volumeClaimTemplates").items();
    let claims =
        claims.take_while(|_| template.kind == "StatefulSet").map(|claim| claim.get("metadata"));
    let named = volumes
        .items()
        .chain(claims)
        .filter_map(|volume| Some((volume.get("name").text()?, volume)));
    let declared = Declared(named.collect());

    for container in containers(&template.spec) {
        for mount in declared.mounts(&container).filter(|mount| mount.volume.is_none()) {
            let cause = format!("the volume {} is mounted but not declared", shown(mount.name));
            findings.error(&mount.field, cause, format!("add it to `{}`", volumes.path));
        }
    }
    for volume in volumes.items() {
        let Some(path) = host_path(&volume) else { continue };
        let is_googles =
            |wanted: &str| wanted == path || wanted.strip_suffix("/lib64") == Some(path);
        if !pod.facts.volumes.iter().filter_map(|wanted| wanted.host_path).any(is_googles)
            && !path.starts_with(HOST_LOGS)
        {
            findings.warn(
                &volume,
                format!("Autopilot refuses the host path {} by default", shown(path)),
                ADMISSION_FIX,
            );
        }
    }
    for wanted in pod.facts.volumes {
        check_volume(pod, &declared, wanted, findings);
    }
    if let Some(workload) = &pod.workload {
        check_shared_memory(workload, &declared, findings);
    }
}

fn check_volume<'a>(
    pod: &Pod<'_, 'a>,
    declared: &Declared<'a>,
    wanted: &Volume,
    findings: &mut Findings<'_>,
) {
    // GKE mounts the libraries in the workload itself. A mount of one's own would hide them, so it must be right.
    let own_libraries = (wanted.in_sidecar == Some(LIBRARY_DIR)).then_some(LIBRARY_DIR);
    let users = [
        ("sidecar", &pod.sidecar, wanted.in_sidecar),
        ("workload", &pod.workload, wanted.in_workload.or(own_libraries)),
    ];
    let source = wanted.host_path.map_or("one `emptyDir` for both containers".into(), |path| {
        format!("the host path `{path}`")
    });
    let mut shared = None;
    for (role, container, path) in users {
        let (Some(container), Some(path)) = (container, path) else { continue };
        let fix = format!("mount {source} at `{path}`, to {}", wanted.purpose);
        let Some(mount) = declared.covering(container, path) else {
            let is_optional = role == "workload"
                && (own_libraries.is_some()
                    || wanted.host_path.is_some() && is_privileged(container));
            if !is_optional {
                findings.error(
                    &container.get("volumeMounts"),
                    format!("the {role} has no mount at `{path}`"),
                    fix,
                );
            }
            continue;
        };
        // An undeclared volume has been reported.
        let Some(volume) = &mount.volume else { continue };
        let seen = mount.host_path_at(path);
        let cause = match (wanted.host_path, &seen) {
            (Some(right), Some(seen)) if seen == right => continue,
            (Some(_), Some(seen)) => {
                format!("at `{path}` the {role} sees the node's {}", shown(seen))
            }
            (Some(_), None) => format!("the {role}'s `{path}` is not a host path"),
            (None, _)
                if mount.path != path || (seen.is_none() && !volume.get("emptyDir").exists()) =>
            {
                format!("the {role}'s `{path}` is not an `emptyDir`")
            }
            (None, _) if *shared.get_or_insert(mount.name) != mount.name => {
                format!("the {role}'s `{path}` is not the volume that the sidecar uses")
            }
            (None, _) => continue,
        };
        findings.error(&mount.field, cause, fix);
    }
}

fn check_shared_memory<'a>(
    workload: &Field<'a>,
    declared: &Declared<'a>,
    findings: &mut Findings<'_>,
) {
    let volume = declared.covering(workload, SHARED_MEMORY).and_then(|mount| mount.volume);
    if !volume.is_some_and(|volume| {
        volume.at("emptyDir.medium").is("Memory") || host_path(&volume).is_some()
    }) {
        let cause = format!(
            "`{SHARED_MEMORY}` is not enlarged, and NCCL may fail to start in the default 64 MiB"
        );
        let fix = "mount an `emptyDir` with `medium: Memory` and `sizeLimit: 1Gi` there";
        findings.warn(&workload.get("volumeMounts"), cause, fix);
    }
}
