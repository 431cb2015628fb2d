//! Checks anyone's manifest against a stack's facts.

mod annotations;
mod environment;
mod mpi_job;
mod networks;
mod node;
mod pod;
mod report;
mod shell;
mod sidecar;
mod structure;
mod variables;
mod volumes;

use std::cell::Cell;
use std::collections::HashMap;

pub use report::{CheckedPod, Finding, Report, Severity};

use crate::error::one_line;
use crate::stack::annotation;
use crate::yaml::{self, Field, SyntaxError};
use crate::{Stack, names};
use pod::{Pod, Template};
use report::{Findings, described};

/// Enough for [`Checker::MAX_BYTES`] at 8 bytes a value, which is denser than a manifest in JSON.
const MAX_VALUES: usize = 2_000_000;

/// Checks Pods, Jobs, CronJobs, Deployments, ReplicaSets, StatefulSets, JobSets and MPIJobs, and the
/// network objects beside them. Other objects, and pods with no sign of GPUDirect, are left alone.
///
/// | Area | Errors | Warnings |
/// |---|---|---|
/// | File | Syntax, placeholders, unquoted numbers, nothing to check | A pod in an unknown object |
/// | Node | Accelerator, driver, GPU count or sharing, capabilities | Privileges, placement |
/// | Annotations | Missing, malformed or misplaced | A network neither `vpcN` nor in the file |
/// | Sidecar | Missing; wrong image, flags or capabilities | Old tags or flags, blocking a Job |
/// | Volumes | Undeclared, missing, or one folder off | A small `/dev/shm` |
/// | Variables | Missing, wrong, or with quotes in the value | Unexpected, or out of sight |
/// | MPIJob | Sidecar first, lost variables, too many ranks | Slots, policies, MPI's interfaces |
///
/// Variables are followed through `env`, ConfigMaps in the same file, inline shell scripts without
/// their control flow, `mpirun -x` and Google's `nccl-env-profile.sh`. Script files, Secrets and an
/// image's own `ENV` are out of sight. A missing field is reported at its nearest ancestor's line.
///
/// Autopilot's admission rules for these pods are not published. Google's Autopilot test pods pass;
/// those for Standard clusters do not, since they select no accelerator.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Checker {
    /// The stack to hold every GPU pod against. By default each pod's own settings tell.
    pub stack: Option<Stack>,
    /// The plugin that the cluster's installer deploys. By default that of an installer in the same
    /// file, else the one that a generated job records, else the one that the pod's images belong
    /// to, else that of [`Setup`](crate::Setup).
    pub plugin_tag: Option<String>,
}

impl Checker {
    /// The size of the largest text that is checked.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Checks a YAML or JSON text of any number of documents. A syntax error is a finding too.
    pub fn check(&self, text: &str) -> Report {
        if text.len() > Self::MAX_BYTES {
            let cause = format!("the file is larger than {} MiB", Self::MAX_BYTES >> 20);
            let finding = about_the_file(1, cause, "check its objects in several parts");
            return Report { checked: vec![], findings: vec![finding] };
        }
        let documents = match yaml::read(text, MAX_VALUES) {
            Ok(documents) => documents,
            Err(error) => {
                return Report { checked: vec![], findings: vec![unreadable(text, &error)] };
            }
        };
        let roots = documents.iter().map(Field::root).filter(Field::has_value);
        let objects: Vec<_> = roots.flat_map(unpack).collect();
        let file = Surroundings::new(&objects);
        let mut report = Report::default();
        let mut saw_network = false;
        for object in &objects {
            let findings = &mut Findings { object: &title(object), report: &mut report };
            structure::check_object(object, findings);
            saw_network |= networks::check(object, &file, findings);
            let templates = Template::all_in(object);
            if templates.is_empty() && object.holds_key(annotation::INTERFACES) {
                let kind = object.get("kind");
                let cause =
                    format!("no pod is checked in an object whose kind is {}", described(&kind));
                findings.warn(
                    &kind,
                    cause,
                    "correct the spelling, or check its pod template as a `Pod`",
                );
            }
            templates.iter().for_each(|template| self.check_template(template, &file, findings));
        }
        let saw_installer = !file.installed_plugins.is_empty();
        if report.checked.is_empty() && !saw_network && !saw_installer && report.passed() {
            let cause = "there is no pod here that shows any sign of GPUDirect";
            let fix = "check the right file, or name the stack to have every GPU pod checked";
            report.findings.push(about_the_file(1, cause.into(), fix));
        }
        report.findings.sort_by_key(|finding| finding.line);
        report
    }

    fn check_template(
        &self,
        template: &Template<'_>,
        file: &Surroundings<'_>,
        findings: &mut Findings<'_>,
    ) {
        if findings.report.is_full() {
            return;
        }
        structure::check_template(template, findings);
        let forced = self.stack.filter(|_| template.uses_gpus());
        let Some(stack) = forced.or_else(|| Some(self.stack.unwrap_or(template.guess_stack()?)))
        else {
            return;
        };
        let recorded = template.annotations().get(annotation::PLUGIN).text();
        let plugin = (self.plugin_tag.as_deref())
            .or(file.installed_plugins.get(&stack).copied())
            .or(recorded)
            .or_else(|| template.implied_plugin(stack.facts()))
            .unwrap_or(stack.facts().pinned_plugin);
        let pod = Pod::new(template, stack, plugin);
        let checked = CheckedPod {
            object: findings.object.to_owned(),
            stack,
            plugin_tag: pod.plugin.clone(),
        };
        findings.report.checked.push(checked);

        node::check(&pod, findings);
        annotations::check(&pod, file, findings);
        sidecar::check(&pod, findings);
        volumes::check(&pod, findings);
        variables::check(&pod, file, findings);
        mpi_job::check(&pod, file, findings);
    }
}

/// What the other objects of a file say about a pod.
struct Surroundings<'a> {
    /// By kind and name.
    objects: HashMap<(&'a str, &'a str), Field<'a>>,
    installed_plugins: HashMap<Stack, &'a str>,
    /// The bytes that variables may still expand to, in all of its containers together.
    expansion_left: Cell<usize>,
}

impl<'a> Surroundings<'a> {
    fn new(objects: &[Field<'a>]) -> Self {
        let named = |object: &Field<'a>| {
            Some(((object.get("kind").text()?, object.at("metadata.name").text()?), object.clone()))
        };
        let plugin = |container: Field<'a>| {
            let (repository, tag) = names::split_image(container.get("image").text()?);
            let stack = Stack::all().find(|stack| stack.facts().plugin_image == repository)?;
            Some((stack, tag?))
        };
        let daemon_sets = objects.iter().filter(|object| object.get("kind").is("DaemonSet"));
        let containers =
            daemon_sets.flat_map(|object| pod::containers(&object.at("spec.template.spec")));
        Self {
            objects: objects.iter().filter_map(named).collect(),
            installed_plugins: containers.filter_map(plugin).collect(),
            expansion_left: Cell::new(Checker::MAX_BYTES),
        }
    }

    fn find(&self, kind: &'a str, name: &'a str) -> Option<&Field<'a>> {
        self.objects.get(&(kind, name))
    }
}

/// The objects of a document: itself, or the items of what `kubectl get` prints for several.
fn unpack(document: Field<'_>) -> Vec<Field<'_>> {
    let is_list = document.get("kind").text().is_some_and(|kind| kind.ends_with("List"));
    let items = document.get("items");
    if is_list && items.is_list() { items.items().collect() } else { vec![document] }
}

fn title(object: &Field<'_>) -> String {
    let parts = [object.get("kind").text(), object.at("metadata.name").text()];
    parts.into_iter().flatten().map(one_line).collect::<Vec<_>>().join(" ")
}

fn unreadable(text: &str, error: &SyntaxError) -> Finding {
    let hints = [
        ("\u{a0}", "replace the no-break spaces, which a web page leaves behind, with plain ones"),
        ("```", "remove the Markdown fences"),
        ("  ...", "replace the `...` placeholder with real fields, or remove it"),
    ];
    let nearby: Vec<_> = text.lines().skip(error.line.saturating_sub(2)).take(2).collect();
    let hint = hints.iter().find(|(sign, _)| nearby.iter().any(|line| line.contains(sign)));
    let usual = "correct the file at this line or just above it; look at the indentation first";
    let fix = hint.map_or(usual, |(_, fix)| fix);
    about_the_file(error.line, format!("the file cannot be read as YAML: {}", error.cause), fix)
}

fn about_the_file(line: usize, cause: String, fix: &str) -> Finding {
    let (object, path) = Default::default();
    Finding { severity: Severity::Error, line, object, path, cause, fix: fix.into() }
}
