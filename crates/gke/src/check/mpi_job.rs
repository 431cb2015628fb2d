//! What the MPI operator needs, beyond a good worker pod.

use super::environment::{Run, follow};
use super::pod::{Pod, Template, containers, gpu_limit, is_sidecar};
use super::report::{Findings, described};
use super::shell::UNKNOWN;
use super::{Severity, Surroundings, structure};
use crate::stack::{CONTROL_NIC, GPUS_PER_NODE, annotation};
use crate::yaml::Field;
use crate::{Error, job, names};

const TCP_INTERFACES: &str = "btl_tcp_if_include";

fn launcher<'a>(job: &Field<'a>) -> Field<'a> {
    job.at("spec.mpiReplicaSpecs.Launcher")
}

/// Open MPI gives a remote rank only the variables that it is told to. The others pass on all.
fn is_open_mpi(job: &Field<'_>) -> bool {
    job.at("spec.mpiImplementation").text().is_none_or(|name| name == "OpenMPI")
}

/// What the launcher does, if this is the pod of an MPIJob.
pub(super) fn follow_launcher<'a>(pod: &Pod<'_, 'a>, file: &Surroundings<'a>) -> Option<Run<'a>> {
    let job = &pod.template.object;
    let container = launcher(job).at("template.spec.containers").items().next();
    container
        .filter(|_| pod.template.kind == "MPIJob")
        .map(|container| follow(&container, file, !is_open_mpi(job)))
}

pub(super) fn check<'a>(pod: &Pod<'_, 'a>, file: &Surroundings<'a>, findings: &mut Findings<'_>) {
    if pod.template.kind != "MPIJob" {
        return;
    }
    if let Some(workload) = pod.workload.as_ref().filter(|workload| !workload.path.ends_with("[0]"))
    {
        let cause =
            "the workload is not the first container, which alone gets the operator's ssh keys";
        findings.error(workload, cause, "list it before the sidecar");
    }
    let job = &pod.template.object;
    let launcher_works = job.at("spec.runLauncherAsWorker").is_true();
    // A launcher that works is a second pod of the job, whose own faults are reported once.
    if launcher_works && pod.template.root.path != launcher(job).get("template").path {
        return;
    }
    let workers = job.at("spec.mpiReplicaSpecs.Worker.replicas").number().unwrap_or(0);
    check_job(job, workers, findings);
    if !launcher_works {
        check_launcher(job, findings);
    }
    if let Some(run) = follow_launcher(pod, file).filter(|_| is_open_mpi(job)) {
        check_mpirun(job, &run, u64::from(workers) + u64::from(launcher_works), findings);
    }
}

fn check_job(job: &Field<'_>, workers: u32, findings: &mut Findings<'_>) {
    findings.expect(
        Severity::Error,
        &job.get("apiVersion"),
        "the API version",
        "kubeflow.org/v2beta1",
    );
    let name = job.at("metadata.name");
    if let Some(Err(Error::Invalid { rule, .. })) =
        name.text().map(|name| names::label("", name, job::longest_name(workers)))
    {
        findings.error(
            &name,
            "the operator cannot make the workers' host names from this name",
            rule,
        );
    }
    let worker = job.at("spec.mpiReplicaSpecs.Worker");
    if worker.exists() && workers == 0 {
        findings.error(
            &worker.get("replicas"),
            "the job has no workers",
            "set it to the number of nodes",
        );
    }
    let launchers = launcher(job).get("replicas");
    if launchers.has_value() {
        findings.expect(Severity::Error, &launchers, "the number of launchers", "1");
    }
    let advice = [
        ("spec.slotsPerWorker", &["8"][..], "not every GPU gets a rank"),
        (
            "spec.runPolicy.cleanPodPolicy",
            &["Running", "All"],
            "the workers keep their GPUs after the job ends",
        ),
        (
            "spec.launcherCreationPolicy",
            &["WaitForWorkersReady"],
            "the launcher may give up before the GPU nodes exist",
        ),
    ];
    for (path, values, consequence) in advice {
        let field = job.at(path);
        if !values.iter().any(|value| field.is(value)) {
            let cause = format!("`{path}` is {}, so {consequence}", described(&field));
            findings.warn(&field, cause, format!("set it to `{}`", values[0]));
        }
    }
}

fn check_launcher(job: &Field<'_>, findings: &mut Findings<'_>) {
    let root = launcher(job).get("template");
    let template = Template { object: job.clone(), kind: "MPIJob", spec: root.get("spec"), root };
    structure::check_template(&template, findings);
    let takes_a_node =
        |container: Field<'_>| is_sidecar(&container) || gpu_limit(&container).number() > Some(0);
    if containers(&template.spec).any(takes_a_node)
        || template.annotations().get(annotation::INTERFACES).exists()
    {
        let cause = "the launcher runs no rank, yet asks for GPUs or GPUDirect";
        findings.warn(
            &template.root,
            cause,
            "remove its GPU limit, sidecar and network annotations",
        );
    }
}

fn check_mpirun(job: &Field<'_>, run: &Run<'_>, nodes: u64, findings: &mut Findings<'_>) {
    let Some(launch) = &run.launch else { return };
    let after = |flags: &[&str]| {
        launch.args.windows(2).find(|pair| flags.contains(&&*pair[0])).map(|pair| &*pair[1])
    };

    let gpus = nodes * u64::from(GPUS_PER_NODE);
    let slots = nodes * u64::from(job.at("spec.slotsPerWorker").number().unwrap_or(1));
    let ranks = after(&["-np", "--np", "-n"]).and_then(|count| count.parse::<u64>().ok());
    if let Some(ranks) = ranks.filter(|&ranks| ranks != slots) {
        let severity = if ranks > slots { Severity::Error } else { Severity::Warning };
        let cause = format!("`mpirun` starts {ranks} ranks, and the workers have {slots} slots");
        findings.add(
            severity,
            &run.command,
            cause,
            format!("use `-np {gpus}` and `slotsPerWorker: {GPUS_PER_NODE}`"),
        );
    }

    let from_variable =
        run.container.get(&format!("OMPI_MCA_{TCP_INTERFACES}")).map(|setting| &*setting.value);
    if !after(&[TCP_INTERFACES])
        .or(from_variable)
        .is_some_and(|nic| nic == CONTROL_NIC || nic.contains(UNKNOWN))
    {
        let fix = format!("pass `--mca btl tcp,self --mca {TCP_INTERFACES} {CONTROL_NIC}`");
        findings.warn(&run.command, "nothing keeps MPI's own traffic off the GPU interfaces", fix);
    }
}
