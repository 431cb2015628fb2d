//! The container that manages the GPUs' receive buffers.

use super::pod::{Pod, base_name, capabilities, command_line, is_privileged};
use super::report::{Findings, described};
use crate::error::shown;
use crate::yaml::Field;
use crate::{Stack, names};

pub(super) fn check(pod: &Pod<'_, '_>, findings: &mut Findings<'_>) {
    let wanted = &pod.facts.sidecar;
    let Some(sidecar) = &pod.sidecar else {
        let cause = format!(
            "there is no `{}` sidecar, without which GPUDirect cannot receive",
            wanted.name
        );
        let fix =
            format!("add the container that `headspan gke job --stack {}` prints", pod.facts.name);
        return findings.error(&pod.template.spec.get("containers"), cause, fix);
    };
    if !sidecar.get("name").is(wanted.name) {
        let cause = "Autopilot may admit the sidecar's host paths only under Google's name for it";
        findings.warn(&sidecar.get("name"), cause, format!("call it `{}`", wanted.name));
    }
    for needed in wanted.capabilities.iter().filter(|_| !is_privileged(sidecar)) {
        if capabilities(sidecar).all(|(name, _)| name != *needed) {
            let added = sidecar.at("securityContext.capabilities.add");
            findings.error(
                &added,
                format!("the sidecar lacks the capability `{needed}`"),
                "add it to this list",
            );
        }
    }
    check_image(pod, &sidecar.get("image"), findings);
    check_command(pod, sidecar, findings);
    check_lifetime(pod, sidecar, findings);
}

fn check_image(pod: &Pod<'_, '_>, image: &Field<'_>, findings: &mut Findings<'_>) {
    let (wanted, plugin) = (pod.facts.sidecar.image, &pod.plugin);
    let fix = format!("use `{wanted}:{}`", pod.release.sidecar);
    let (repository, tag) = names::split_image(image.text().unwrap_or_default());
    if repository != wanted {
        let is_of_other_stack = Stack::all().any(|stack| stack.facts().sidecar.image == repository);
        if is_of_other_stack
            || !base_name(wanted).starts_with(base_name(repository))
            || !repository.contains('/')
        {
            let cause = format!(
                "the image is {}, which is not the {} sidecar",
                described(image),
                pod.facts.name
            );
            return findings.error(image, cause, fix);
        }
        findings.warn(
            image,
            "Autopilot may admit the sidecar only from Google's own repository",
            &fix,
        );
    }
    if pod.facts.release(plugin).is_none() {
        let cause = format!(
            "plugin {plugin} is unknown here, so the variables of {} are expected",
            pod.release.plugin
        );
        findings.warn(
            image,
            cause,
            "compare the sidecar's tag and the variables with Google's release notes",
        );
    } else if tag != Some(pod.release.sidecar) {
        let its_release = pod.facts.releases.iter().find(|release| Some(release.sidecar) == tag);
        let origin = its_release
            .map_or("no known plugin".into(), |release| format!("plugin {}", release.plugin));
        let tag = shown(tag.unwrap_or("latest"));
        let cause = format!(
            "sidecar {tag} was released with {origin}, and the plugin is taken to be {plugin}"
        );
        findings.warn(
            image,
            cause,
            format!("{fix}, or give the tag of the plugin that is installed"),
        );
    }
}

/// The words of a command line, however it is quoted or spread over strings.
fn bare_words<'a>(line: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let is_gap = |c: char| c.is_whitespace() || "\\\"'=;".contains(c);
    line.into_iter().flat_map(|text| text.split(is_gap)).filter(|word| !word.is_empty()).collect()
}

fn check_command(pod: &Pod<'_, '_>, sidecar: &Field<'_>, findings: &mut Findings<'_>) {
    let wanted = &pod.facts.sidecar;
    let field = sidecar.get(if sidecar.get("args").exists() { "args" } else { "command" });
    let (given, googles) = (command_line(sidecar), [wanted.command, wanted.args].concat());
    let words = bare_words(given.iter().copied());
    let before = findings.report.findings.len();
    for &essential in wanted.essentials {
        let phrase = bare_words([essential]);
        if !words.windows(phrase.len()).any(|window| window == phrase) {
            findings.error(
                &field,
                format!("the sidecar's command lacks `{essential}`"),
                exact_command(pod),
            );
        }
    }
    let retired: Vec<_> =
        pod.release.retired_flags.iter().copied().filter(|flag| words.contains(flag)).collect();
    if !retired.is_empty() {
        let cause = format!("sidecar {} has retired {}", pod.release.sidecar, retired.join(", "));
        findings.warn(&field, cause, "remove these flags");
    }
    let is_googles = without_older_flags(pod, &words) == bare_words(googles);
    if findings.report.findings.len() == before && !is_googles {
        let cause = "the sidecar's command is not Google's, which may be all that Autopilot admits";
        findings.warn(&field, cause, exact_command(pod));
    }
}

/// Leaves out the flags that Google gave to older sidecars, and their numbers.
fn without_older_flags<'a>(pod: &Pod<'_, '_>, words: &[&'a str]) -> Vec<&'a str> {
    let older = pod.facts.releases.last().map_or(&[][..], |newest| newest.retired_flags);
    let (mut words, mut rest) = (words.iter().copied().peekable(), Vec::new());
    while let Some(word) = words.next() {
        if older.contains(&word) {
            words.next_if(|value| value.parse::<u32>().is_ok());
        } else {
            rest.push(word);
        }
    }
    rest
}

fn exact_command(pod: &Pod<'_, '_>) -> String {
    match (pod.facts.sidecar.command, pod.facts.sidecar.args) {
        (command, []) => format!("use `command: {command:?}`"),
        (command, args) => format!("use `command: {command:?}` and `args: {args:?}`"),
    }
}

fn check_lifetime(pod: &Pod<'_, '_>, sidecar: &Field<'_>, findings: &mut Findings<'_>) {
    let policy = sidecar.get("restartPolicy");
    if !sidecar.path.contains(".initContainers[") {
        if matches!(pod.template.kind, "Job" | "CronJob" | "JobSet") {
            let cause = "the sidecar never exits, so the job will never complete";
            findings.warn(
                sidecar,
                cause,
                "move it to `initContainers`, with `restartPolicy: Always`",
            );
        }
    } else if policy.is("Always") {
        let cause =
            "Google does not confirm that Autopilot admits the sidecar as an init container";
        findings.warn(
            sidecar,
            cause,
            "see whether `kubectl apply --dry-run=server` admits the pod",
        );
    } else {
        let cause = "the sidecar never exits, so as a plain init container it keeps the workload from starting";
        findings.error(&policy, cause, "set it to `Always`");
    }
}
