//! Holds the ranks' environment against the variables of the installed release.

use super::environment::{Environment, Setting, follow};
use super::pod::Pod;
use super::report::Findings;
use super::shell::UNKNOWN;
use super::{Severity, Surroundings, mpi_job};
use crate::error::shown;
use crate::stack::{LIBRARY_DIR, PROFILE_VARIABLE, Variable};
use crate::yaml::Field;

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// The ranks' environment, and where and how to add to it.
struct Ranks<'a> {
    environment: Environment<'a>,
    place: Field<'a>,
    how_to_add: &'static str,
}

pub(super) fn check<'a>(pod: &Pod<'_, 'a>, file: &Surroundings<'a>, findings: &mut Findings<'_>) {
    let Some(workload) = &pod.workload else { return };
    let own = follow(workload, file, true);
    let mut ranks = match mpi_job::follow_launcher(pod, file) {
        None => Ranks {
            environment: own.launch.map_or(own.container, |launch| launch.ranks),
            place: workload.get("env"),
            how_to_add: "add to `env`",
        },
        Some(launcher) => {
            if launcher.container.profile.is_some() {
                let cause =
                    "the launcher sources the profile script, which exists only on GPU nodes";
                findings.error(
                    &launcher.command,
                    cause,
                    "source it in the command that `mpirun` starts on each rank",
                );
            }
            let mut unknown = Environment::default();
            unknown.unseen = Some("the launcher's own program".into());
            let environment = launcher.launch.map_or(unknown, |launch| launch.ranks);
            let is_stranded = |variable: &&Variable| {
                own.container.get(variable.name).is_some()
                    && environment.get(variable.name).is_none()
            };
            if let Some(variable) = pod.facts.variables.iter().find(is_stranded) {
                let cause = format!(
                    "`{}` is in the worker's `env`, which sshd does not pass to the ranks",
                    variable.name
                );
                findings.warn(
                    &workload.get("env"),
                    cause,
                    "give the variables to `mpirun` instead",
                );
            }
            Ranks {
                environment,
                place: launcher.command,
                how_to_add: "give to `mpirun`, each after `-x`",
            }
        }
    };
    check_profile(pod, &mut ranks, findings);
    check_library_path(&ranks, findings);
    check_settings(pod, &ranks, findings);
}

fn check_profile(pod: &Pod<'_, '_>, ranks: &mut Ranks<'_>, findings: &mut Findings<'_>) {
    let Some(profile) = &ranks.environment.profile else { return };
    if pod.facts.profile_scripts.is_empty() {
        ranks.environment.profile = None;
        ranks.environment.unseen =
            Some(format!("a profile script, though Google documents none for {},", pod.facts.name));
        return;
    }
    if !profile.has_library_dir {
        let cause = "the profile script fails unless `NCCL_LIB_DIR` is set";
        findings.error(
            &ranks.place,
            cause,
            format!("set `NCCL_LIB_DIR={LIBRARY_DIR}` before sourcing it"),
        );
    }
    if !profile.in_bash {
        findings.warn(
            &ranks.place,
            "the profile script needs bash, which `sh` may not be",
            "run `bash -c`",
        );
    }
}

fn check_library_path(ranks: &Ranks<'_>, findings: &mut Findings<'_>) {
    let setting = ranks.environment.get(LIBRARY_PATH);
    let value = setting.map_or("", |setting| &setting.value);
    if ranks.environment.profile.is_some()
        || value.split(':').any(|dir| dir.trim_end_matches('/') == LIBRARY_DIR)
    {
        return;
    }
    // NVIDIA's images have that folder in their own `ENV`.
    let is_left_to_image = setting.is_none() && ranks.environment.inherits_image;
    let is_visible =
        ranks.environment.unseen.is_none() && !value.contains(UNKNOWN) && !is_left_to_image;
    let (severity, verb) =
        if is_visible { (Severity::Error, "lacks") } else { (Severity::Warning, "may lack") };
    let cause =
        format!("the ranks' `{LIBRARY_PATH}` {verb} `{LIBRARY_DIR}`, where the NCCL plugin is");
    match setting {
        Some(setting) => findings.add(severity, &setting.origin, cause, "add that folder to it"),
        None => findings.add(
            severity,
            &ranks.place,
            cause,
            format!("{}: {LIBRARY_PATH}={LIBRARY_DIR}", ranks.how_to_add),
        ),
    }
}

fn check_settings(pod: &Pod<'_, '_>, ranks: &Ranks<'_>, findings: &mut Findings<'_>) {
    let environment = &ranks.environment;
    let differs = |variable: &&Variable| match environment.get(variable.name) {
        Some(setting) => !variable.values.contains(&&*setting.value),
        None => variable.required && !(variable.scripted && environment.profile.is_some()),
    };
    let is_chosen = |profile: &&[Variable]| {
        profile.iter().any(|variable| variable.name == PROFILE_VARIABLE && !differs(&variable))
    };
    let profiles = pod.release.profiles;
    let profile = profiles.iter().copied().find(is_chosen).unwrap_or(profiles[0]);
    let mut missing = Vec::new();
    for variable in pod.facts.variables.iter().chain(profile).filter(differs) {
        match environment.get(variable.name) {
            Some(setting) => report_value(pod, variable, setting, findings),
            None => missing.push(variable),
        }
    }
    let what = match missing[..] {
        [] => return,
        [one] => format!("`{}`", one.name),
        _ => format!("{} variables", missing.len()),
    };
    let cause = format!("the ranks lack {what}, which plugin {} needs", pod.plugin);
    let list: Vec<_> = missing
        .iter()
        .map(|variable| format!("{}={}", variable.name, variable.values[0]))
        .collect();
    let fix = format!("{}: {}", ranks.how_to_add, list.join(" "));
    match &environment.unseen {
        None => findings.error(&ranks.place, cause, fix),
        Some(unseen) => {
            findings.warn(&ranks.place, format!("unless {unseen} sees to it, {cause}"), fix)
        }
    }
}

fn report_value(
    pod: &Pod<'_, '_>,
    variable: &Variable,
    setting: &Setting<'_>,
    findings: &mut Findings<'_>,
) {
    let (name, value, plugin) = (variable.name, &setting.value, &pod.plugin);
    let Some(wanted) = variable.values.first() else {
        return findings.warn(
            &setting.origin,
            format!("`{name}` is set, and plugin {plugin} expects it unset"),
            "remove it",
        );
    };
    if value.contains(UNKNOWN) {
        let cause = format!("the value of `{name}` is not in this file");
        return findings.warn(&setting.origin, cause, format!("make sure that it is `{wanted}`"));
    }
    let cause = match value {
        _ if variable.values.contains(&value.trim_matches(['"', '\'', '\\'])) => {
            format!("the quotes in {} are part of the value of `{name}`", shown(value))
        }
        _ if wanted.strip_prefix(value.as_str()).is_some_and(|rest| rest.starts_with(';')) => {
            format!("`{name}` ends at its first `;`, which a shell needs quoted")
        }
        _ => format!("`{name}` is {}, which is not what plugin {plugin} expects", shown(value)),
    };
    let severity = if variable.required { Severity::Error } else { Severity::Warning };
    findings.add(severity, &setting.origin, cause, format!("set it to `{wanted}`"));
}
