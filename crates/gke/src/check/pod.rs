//! Finds the pods in an object, the stack that each is meant for, and its two containers.

use crate::error::one_line;
use crate::stack::{Facts, GPU_RESOURCE, GPUS_PER_NODE, Release, annotation, selector};
use crate::yaml::Field;
use crate::{Stack, names};

/// A pod, or a template for pods, in its object.
pub(super) struct Template<'a> {
    pub(super) object: Field<'a>,
    pub(super) kind: &'a str,
    /// The map that holds `metadata` and `spec`.
    pub(super) root: Field<'a>,
    pub(super) spec: Field<'a>,
}

impl<'a> Template<'a> {
    pub(super) fn all_in(object: &Field<'a>) -> Vec<Self> {
        let kind = object.get("kind").text().unwrap_or_default();
        let roots = match kind {
            "Pod" => vec![object.clone()],
            "Job" | "Deployment" | "ReplicaSet" | "StatefulSet" => vec![object.at("spec.template")],
            "CronJob" => vec![object.at("spec.jobTemplate.spec.template")],
            "JobSet" => object
                .at("spec.replicatedJobs")
                .items()
                .map(|job| job.at("template.spec.template"))
                .collect(),
            "MPIJob" => {
                let replicas = object.at("spec.mpiReplicaSpecs");
                let launcher_works = object.at("spec.runLauncherAsWorker").is_true();
                let workers = replicas.get("Worker").exists() || !launcher_works;
                let roles = [("Launcher", launcher_works), ("Worker", workers)];
                let working = roles.into_iter().filter(|&(_, works)| works);
                working.map(|(role, _)| replicas.get(role).get("template")).collect()
            }
            _ => vec![],
        };
        roots
            .into_iter()
            .map(|root| Self { object: object.clone(), kind, spec: root.get("spec"), root })
            .collect()
    }

    pub(super) fn annotations(&self) -> Field<'a> {
        self.root.at("metadata.annotations")
    }

    /// Where the pod asks for a node label: in its selector, or as the only choice of a required affinity.
    pub(super) fn node_label(&self, key: &str) -> Field<'a> {
        let selected = self.spec.get("nodeSelector").get(key);
        let required =
            self.spec.at("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution");
        let expressions = required
            .get("nodeSelectorTerms")
            .items()
            .flat_map(|term| term.get("matchExpressions").items());
        let mut choices = expressions
            .filter(|expression| {
                expression.get("key").is(key) && expression.get("operator").is("In")
            })
            .flat_map(|expression| expression.get("values").items());
        match choices.next() {
            Some(first)
                if !selected.exists() && choices.all(|other| other.text() == first.text()) =>
            {
                first
            }
            _ => selected,
        }
    }

    pub(super) fn uses_gpus(&self) -> bool {
        containers(&self.spec).any(|container| gpu_limit(&container).exists())
    }

    /// The stack that most of the pod's settings belong to, so that the odd one out is reported.
    pub(super) fn guess_stack(&self) -> Option<Stack> {
        let scored = Stack::all().map(|stack| (self.signs_of(stack.facts()), stack));
        scored
            .filter(|&(signs, _)| signs > 0)
            .max_by_key(|&(signs, _)| signs)
            .map(|(_, stack)| stack)
    }

    /// The plugin that the pod's images tell of: its own image, or else the sidecar's.
    pub(super) fn implied_plugin(&self, facts: &Facts) -> Option<&'a str> {
        let tag = |container: Field<'a>| names::split_image(container.get("image").text()?).1;
        let plugin = containers(&self.spec).find(|it| repository(it) == facts.plugin_image);
        plugin.and_then(tag).filter(|tag| facts.release(tag).is_some()).or_else(|| {
            let sidecar = tag(containers(&self.spec).find(is_sidecar)?)?;
            Some(facts.release_of_sidecar(sidecar)?.plugin)
        })
    }

    fn signs_of(&self, facts: &Facts) -> usize {
        let any = |holds: &dyn Fn(&Field<'a>) -> bool| {
            containers(&self.spec).any(|container| holds(&container))
        };
        let annotations = self.annotations();
        let interfaces = annotations.get(annotation::INTERFACES).text().unwrap_or_default();
        let is_ours = |variable: Field<'_>| {
            variable.get("name").text().is_some_and(|name| name.starts_with(facts.variable_prefix))
        };
        let signs = [
            any(&|container| container.get("name").is(facts.sidecar.name)),
            any(&|container| repository(container) == facts.sidecar.image),
            any(&|container| container.get("env").items().any(is_ours)),
            annotations.get(&format!("{}{}", annotation::DEVICES, facts.sidecar.name)).exists(),
            self.uses_gpus() && interfaces.matches("interfaceName").count() == facts.gpu_nics + 1,
            // A pod with fewer GPUs has the same accelerator, and no use for GPUDirect.
            self.node_label(selector::ACCELERATOR).is(facts.accelerator)
                && any(&|container| gpu_limit(container).number() == Some(GPUS_PER_NODE)),
        ];
        signs.into_iter().filter(|&sign| sign).count()
    }
}

/// A template whose stack is settled.
pub(super) struct Pod<'t, 'a> {
    pub(super) template: &'t Template<'a>,
    pub(super) facts: &'static Facts,
    /// The tag of the installed plugin, and the release to go by.
    pub(super) plugin: String,
    pub(super) release: &'static Release,
    pub(super) sidecar: Option<Field<'a>>,
    pub(super) workload: Option<Field<'a>>,
}

impl<'t, 'a> Pod<'t, 'a> {
    pub(super) fn new(template: &'t Template<'a>, stack: Stack, plugin: &str) -> Self {
        let facts = stack.facts();
        let candidates =
            template.spec.get("containers").items().filter(|c| c.is_map() && !is_sidecar(c));
        let candidates: Vec<_> = candidates.collect();
        let workload = candidates.iter().find(|container| gpu_limit(container).exists());
        Self {
            template,
            facts,
            plugin: one_line(plugin),
            release: facts.nearest_release(plugin),
            sidecar: containers(&template.spec).find(is_sidecar),
            workload: workload.or(candidates.first()).cloned(),
        }
    }
}

/// The containers of a pod's spec, init containers included.
pub(super) fn containers<'a>(spec: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
    spec.get("containers").items().chain(spec.get("initContainers").items())
}

pub(super) fn gpu_limit<'a>(container: &Field<'a>) -> Field<'a> {
    container.at("resources.limits").get(GPU_RESOURCE)
}

pub(super) fn is_privileged(container: &Field<'_>) -> bool {
    container.at("securityContext.privileged").is_true()
}

/// The capabilities that a container adds, without the optional `CAP_`.
pub(super) fn capabilities<'a>(
    container: &Field<'a>,
) -> impl Iterator<Item = (&'a str, Field<'a>)> + use<'a> {
    let added = container.at("securityContext.capabilities.add").items();
    added.filter_map(|item| Some((item.text()?.trim_start_matches("CAP_"), item)))
}

/// A container's `command` and `args`, as written.
pub(super) fn command_line<'a>(container: &Field<'a>) -> Vec<&'a str> {
    let words = container.get("command").items().chain(container.get("args").items());
    words.filter_map(|word| word.text()).collect()
}

/// What follows the last slash.
pub(super) fn base_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn repository<'a>(container: &Field<'a>) -> &'a str {
    names::split_image(container.get("image").text().unwrap_or_default()).0
}

/// Whether this is the sidecar of any stack, from any registry.
pub(super) fn is_sidecar(container: &Field<'_>) -> bool {
    Stack::all().map(|stack| &stack.facts().sidecar).any(|sidecar| {
        container.get("name").is(sidecar.name)
            || base_name(repository(container)) == base_name(sidecar.image)
    })
}
