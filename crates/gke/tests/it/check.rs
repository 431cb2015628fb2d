use headspan_gke::Severity::{Error, Warning};
use headspan_gke::{Checker, Stack};
use serde_json::{Value, json};

use crate::support::*;

/// The JSON pointer of every scalar.
fn leaves(value: &Value, pointer: &str) -> Vec<String> {
    let below =
        |key: String, child| leaves(child, &format!("{pointer}/{}", key.replace('/', "~1")));
    match value {
        Value::Object(map) => {
            map.iter().flat_map(|(key, child)| below(key.clone(), child)).collect()
        }
        Value::Array(list) => {
            list.iter().enumerate().flat_map(|(i, child)| below(i.to_string(), child)).collect()
        }
        _ => vec![pointer.to_owned()],
    }
}

fn with(object: &Value, pointer: &str, value: Value) -> String {
    let mut object = object.clone();
    *object.pointer_mut(pointer).unwrap() = value;
    object.to_string()
}

fn without(object: &Value, pointer: &str) -> String {
    let mut object = object.clone();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    match object.pointer_mut(parent).unwrap() {
        Value::Array(list) => drop(list.remove(key.parse().unwrap())),
        map => drop(map.as_object_mut().unwrap().remove(&key.replace("~1", "/"))),
    }
    object.to_string()
}

#[test]
fn googles_settings_pass_and_tell_the_stack() {
    for (pod, stack) in [(TCPX_POD, Stack::Tcpx), (TCPXO_POD, Stack::Tcpxo)] {
        assert_clean(pod);
        assert_eq!(check(pod).checked[0].stack, stack);
    }
}

#[test]
fn removing_or_changing_any_setting_of_a_pod_is_an_error() {
    let free = [
        "/apiVersion",
        "/metadata/name",
        "/spec/containers/1/name",
        "/spec/containers/1/image",
        "/spec/containers/1/command",
    ];
    let advisable = [
        // `LD_LIBRARY_PATH` may be left to the image.
        "/spec/containers/1/env/0/name",
        "/spec/volumes/3/emptyDir",
        "/spec/containers/1/volumeMounts/0/mountPath",
        "/spec/containers/0/command",
    ];
    for pod in [TCPX_POD, TCPXO_POD].map(parse) {
        let is_tcpxo = pod["spec"]["containers"][0]["name"] == "tcpxo-daemon";
        let settings =
            leaves(&pod, "").into_iter().filter(|leaf| !free.iter().any(|p| leaf.starts_with(p)));
        let mut count = 0;
        for leaf in settings {
            let only_warns =
                advisable[..3 + usize::from(is_tcpxo)].iter().any(|p| leaf.starts_with(p));
            for changed in [without(&pod, &leaf), with(&pod, &leaf, json!("other"))] {
                let report = check(&changed);
                assert!(
                    !report.passed() || only_warns && !report.findings.is_empty(),
                    "{leaf}: {report:#?}"
                );
            }
            count += 1;
        }
        assert!(count > 70, "{count}");
    }
}

#[test]
fn removing_any_interface_or_device_is_an_error() {
    for pod in [TCPX_POD, TCPXO_POD] {
        for line in
            pod.lines().filter(|line| line.contains("interfaceName") || line.contains("- path:"))
        {
            assert!(!check(&edit(pod, &format!("{line}\n"), "")).passed(), "{line}");
        }
    }
}

#[test]
fn removing_or_changing_any_setting_of_a_generated_job_is_caught() {
    let free = [
        "/imagePullPolicy",
        "/requests/",
        "/readinessProbe/",
        "/sizeLimit",
        "/headspan~1",
        "/backoffLimit",
        "/restartPolicy",
        "/mpiImplementation",
        "/metadata/name",
        "/Launcher/",
        "containers/0/name",
        "containers/0/image",
        "containers/0/command",
    ];
    for &stack in Stack::ALL {
        let job = parse(&job(stack).manifest().unwrap());
        for leaf in
            leaves(&job, "").iter().filter(|leaf| !free.iter().any(|part| leaf.contains(part)))
        {
            for changed in [without(&job, leaf), with(&job, leaf, json!("other"))] {
                assert_ne!(check(&changed).findings, [], "{leaf}");
            }
        }
        let pointer = format!("{LAUNCHER}/spec/containers/0/args");
        let args = strings(job.pointer(&pointer).unwrap());
        let optional = ["NCCL_DEBUG", "UCX_", "NCCL_NVLS_ENABLE"];
        let mut count = 0;
        for at in (1..args.len())
            .filter(|&at| args[at - 1] == "-x" && !optional.iter().any(|p| args[at].starts_with(p)))
        {
            let name = args[at].split('=').next().unwrap();
            finding(
                &with(&job, &pointer, json!([&args[..at - 1], &args[at + 1..]].concat())),
                Error,
                name,
            );
            finding(
                &with(&job, &format!("{pointer}/{at}"), json!(format!("{name}=7"))),
                Error,
                name,
            );
            count += 1;
        }
        assert_eq!(count, if stack == Stack::Tcpx { 19 } else { 24 });
    }
}

#[test]
fn a_finding_gives_the_place_the_cause_and_the_fix() {
    let text = edit(TCPX_POD, "version: latest", "version: default");
    assert_eq!(
        check(&text).findings.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["29: error: the node selector `cloud.google.com/gke-gpu-driver-version` is `default`
    at: Pod train, spec.nodeSelector[cloud.google.com/gke-gpu-driver-version]
   fix: set it to `latest`"]
    );
    assert!(text.lines().nth(28).unwrap().ends_with("default"));
}

fn wrap(kind: &str, pod: &Value) -> Value {
    let template = json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
    let job = json!({ "spec": { "template": template } });
    let spec = match kind {
        "JobSet" => json!({ "replicatedJobs": [{ "name": "a", "template": job }] }),
        "CronJob" => json!({ "jobTemplate": job }),
        _ => job["spec"].clone(),
    };
    json!({ "apiVersion": "any/v1", "kind": kind, "metadata": { "name": "outer" }, "spec": spec })
}

#[test]
fn every_kind_is_checked_in_one_file_among_other_objects() {
    let kinds = ["Job", "CronJob", "Deployment", "ReplicaSet", "StatefulSet", "JobSet"];
    let web = json!({ "metadata": {}, "spec": { "containers": [{ "name": "web" }] } });
    let others = [wrap("Deployment", &web), json!({ "apiVersion": "v1", "kind": "Service" })];
    for (pod, errors) in
        [(TCPXO_POD.to_owned(), 0), (edit(TCPXO_POD, "gpu: 8", "gpu: 4"), kinds.len())]
    {
        let objects = [&kinds.map(|kind| wrap(kind, &parse(&pod)))[..], &others].concat();
        let stream: String = objects.iter().map(|object| format!("---\n{object}\n")).collect();
        for report in
            [check(&stream), check(&json!({ "kind": "List", "items": objects }).to_string())]
        {
            assert_eq!((report.checked.len(), report.count(Error)), (kinds.len(), errors));
            assert_eq!(report.count(Warning), 3, "the three kinds that should complete");
        }
    }
}

#[test]
fn annotations_on_the_outer_object_are_named_as_such() {
    let mut job = wrap("Job", &parse(TCPX_POD));
    job["metadata"] = job["spec"]["template"]["metadata"].take();
    assert_eq!(
        finding(&job.to_string(), Error, "outer object").fix,
        "move it to `spec.template.metadata.annotations`"
    );
}

#[test]
fn a_gpudirect_pod_in_another_kind_is_not_skipped_in_silence() {
    let other = wrap("LeaderWorkerSet", &parse(TCPX_POD));
    finding(&format!("{TCPX_POD}---\n{other}"), Warning, "`LeaderWorkerSet`");
    finding(&edit(TCPX_POD, "kind: Pod", "kind: pod"), Warning, "`pod`");
}

#[test]
fn a_file_with_nothing_to_check_never_passes() {
    let one_gpu = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - {name: a, resources: {limits: {nvidia.com/gpu: 1}}}";
    for text in ["", "# nothing\n---\n", "apiVersion: v1\nkind: Service", one_gpu] {
        finding(text, Error, "no pod here");
    }
    let mut checker = Checker::default();
    checker.stack = Some(Stack::Tcpx);
    assert_eq!(checker.check(one_gpu).checked.len(), 1);
    assert_eq!(checker.check(TCPXO_POD).checked[0].stack, Stack::Tcpx);
    assert!(!checker.check(TCPXO_POD).passed());
}

#[test]
fn faults_of_a_pod_are_named() {
    let selector = "  nodeSelector:\n";
    let cases = [
        ("h100-mega-80gb", "h100-80gb", Error, "gke-accelerator"),
        ("gpudirect-tcpxo/", "gpudirect-tcpx/", Error, "not the tcpxo sidecar"),
        ("us-docker.pkg.dev/gce-ai-infra", "mirror.example", Warning, "own repository"),
        ("container.tcpxo-daemon", "container.tcpx-daemon", Error, "does not name the sidecar"),
        ("nvidia-uvm\n", "nvidia-uvm\n      - path: /dev/nvidia8\n", Warning, "/dev/nvidia8"),
        ("\"vpc2\"", "\"vpc1\"", Error, "another interface"),
        ("\"vpc2\"", "\"other\"", Warning, "does not define"),
        ("\"default\"", "\"vpc0\"", Error, "alone"),
        ("value: \"8388608\"", "value: 8388608", Error, "wants a string"),
        ("/dev/aperture_devices\"", "/dev/aperture_devices/\"", Error, "LLCM_DEVICE_DIRECTORY"),
        ("NET_BIND_SERVICE", "NET_BIND_SERVICE, IPC_LOCK", Error, "IPC_LOCK"),
        (
            "securityContext:\n",
            "securityContext:\n        privileged: yes\n",
            Warning,
            "privileged",
        ),
        ("  volumes:\n", "  hostNetwork: true\n  volumes:\n", Warning, "hostNetwork"),
        (
            "  volumes:\n",
            "  volumes:\n    - {name: x, hostPath: {path: /etc}}\n",
            Warning,
            "`/etc`",
        ),
        (
            "      env:\n",
            "      env:\n        - {name: NCCL_ALGO, value: Ring}\n",
            Warning,
            "unset",
        ),
        (
            selector,
            "  nodeSelector:\n    cloud.google.com/gke-spot: true\n",
            Error,
            "wants a string",
        ),
        (
            selector,
            "  nodeSelector:\n    cloud.google.com/gke-gpu-sharing-strategy: mps\n",
            Error,
            "MPS",
        ),
        (
            selector,
            "  nodeSelector:\n    node.kubernetes.io/instance-type: a3-highgpu-8g\n",
            Error,
            "instance-type",
        ),
    ];
    for (from, to, severity, words) in cases {
        finding(&edit(TCPXO_POD, from, to), severity, words);
    }
    finding(
        &edit(TCPX_POD, "socket, mountPath: /tmp", "shm, mountPath: /tmp"),
        Error,
        "the sidecar uses",
    );
}

#[test]
fn equivalent_spellings_pass() {
    let parent = edit(
        TCPXO_POD,
        "path: /home/kubernetes/bin/nvidia/lib64",
        "path: /home/kubernetes/bin/nvidia/",
    );
    assert_clean(&edit(
        &parent,
        "mountPath: /usr/local/nvidia/lib64",
        "mountPath: /usr/local/nvidia",
    ));
    assert_clean(&edit(TCPX_POD, "emptyDir: {}", "emptyDir: "));
    assert_clean(&edit(TCPX_POD, "\"Ring\"", "\"Ring,Tree\""));
    assert_clean(&edit(TCPX_POD, "gpu: 8", "gpu: \"8\""));
    assert_clean(&TCPX_POD.replace("- path:", "  - path:"));

    let term = "{matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-h100-80gb]}]}";
    let required =
        format!("requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}");
    assert_clean(&format!(
        "{}  affinity: {{nodeAffinity: {{{required}}}}}",
        cut(TCPX_POD, "gke-accelerator", "gke-gpu")
    ));

    let simple = edit(TCPXO_POD, "Simple,LL128", "Simple").replace("_config.", "_config_simple.");
    let more = "NCCL_ALGO, value: \"Ring,Tree\"}\n        - {name: NCCL_NVLS_ENABLE, value: \"0\"";
    assert_clean(&edit(&simple, "NCCL_NVLSTREE_MAX_CHUNKSIZE, value: \"131072\"", more));
}

#[test]
fn the_sidecar_may_be_an_init_container_that_restarts() {
    let mut pod = parse(TCPXO_POD);
    pod["spec"]["initContainers"] =
        json!([pod["spec"]["containers"].as_array_mut().unwrap().remove(0)]);
    finding(&pod.to_string(), Error, "plain init container");
    pod["spec"]["initContainers"][0]["restartPolicy"] = json!("Always");
    assert!(check(&pod.to_string()).passed());
    finding(&pod.to_string(), Warning, "does not confirm");
}

/// A pod's `env` as `NAME=value` words in `quote`, and the pod with this command in its place.
fn scripted(pod: &str, quote: &str, command: impl Fn(Vec<String>) -> Value) -> String {
    let mut pod = parse(pod);
    let workload = &mut pod["spec"]["containers"][1];
    let word = |v: &Value| {
        format!("{}={quote}{}{quote}", v["name"].as_str().unwrap(), v["value"].as_str().unwrap())
    };
    workload["command"] =
        command(workload["env"].take().as_array().unwrap().iter().map(word).collect());
    pod.to_string()
}

#[test]
fn variables_are_followed_through_scripts() {
    let bash = |quote, script: fn(Vec<String>) -> String| {
        scripted(TCPX_POD, quote, |words| json!(["bash", "-ec", script(words)]))
    };
    assert_clean(&bash("'", |words| format!("export {}; train", words.join("\nexport "))));
    assert_clean(&bash("\"", |words| format!("# it's long\n{} train", words.join(" \\\n  "))));
    assert_clean(&bash("'", |words| format!("set -a; {}\ntrain", words.join("\n"))));
    assert_clean(&bash("", |words| {
        format!("F='-x {}'; mpirun -np $N $F train", words.join(" -x "))
    }));
    assert_clean(&scripted(TCPX_POD, "", |words| {
        json!([vec!["env".into()], words, vec!["train".into()]].concat())
    }));
    finding(&bash("'", |words| format!("{}\ntrain", words.join("\n"))), Error, "lack 18 variables");
    finding(
        &bash("'", |words| format!("# export {}\ntrain", words.join(" "))),
        Error,
        "lack 18 variables",
    );
    finding(
        &bash("'", |words| format!("export {}; unset NCCL_ALGO", words.join(" "))),
        Error,
        "NCCL_ALGO",
    );
    finding(&bash("", |words| format!("export {}", words.join("\nexport "))), Error, "first `;`");

    let hidden = bash("", |_| "/scripts/run.sh".into());
    assert!(check(&hidden).passed());
    finding(&hidden, Warning, "unless `/scripts/run.sh`");
}

#[test]
fn the_profile_script_stands_in_for_all_but_one_variable() {
    let run = |shell: &str, script: &str| scripted(TCPXO_POD, "", |_| json!([shell, "-c", script]));
    let script = "export NCCL_BUFFSIZE=1 NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY=/dev/aperture_devices
        NCCL_LIB_DIR=/usr/local/nvidia/lib64
        source ${NCCL_LIB_DIR}/nccl-env-profile.sh && train";
    assert_clean(&run("bash", script));
    finding(&run("sh", script), Warning, "needs bash");
    finding(&run("bash", &edit(script, "NCCL_LIB_DIR=", "OTHER=")), Error, "NCCL_LIB_DIR");
    finding(&run("bash", &edit(script, "LLCM_DEVICE", "OTHER")), Error, "LLCM_DEVICE_DIRECTORY");
    finding(
        &run("bash", &edit(script, "&& train", "&& NCCL_CROSS_NIC=1 train")),
        Error,
        "NCCL_CROSS_NIC",
    );
}

#[test]
fn a_config_map_counts_where_the_file_has_it() {
    let pod = edit(
        &cut(TCPX_POD, "NCCL_ALGO", "NCCL_PROTO"),
        "      env:",
        "      envFrom: [configMapRef: {name: nccl}]\n      env:",
    );
    let with_map = |value| {
        format!(
            "{pod}---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: nccl}}, data: {{NCCL_ALGO: {value}}}}}"
        )
    };
    finding(&pod, Warning, "envFrom");
    assert_clean(&with_map("Ring"));
    finding(&with_map("Tree"), Error, "NCCL_ALGO");
}

#[test]
fn the_installed_plugin_decides_what_is_expected() {
    let old = edit(TCPX_POD, "v2.0.12", "v2.0.15");
    assert_eq!(check(&old).checked[0].plugin_tag, "v3.1.12");
    let image =
        "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpx/nccl-plugin-gpudirecttcpx-dev:v3.1.12";
    let installer =
        wrap("DaemonSet", &json!({ "spec": { "initContainers": [{ "image": image }] } }));
    assert_clean(&installer.to_string());
    assert_clean(&format!("{old}---\n{installer}"));
    finding(&format!("{TCPX_POD}---\n{installer}"), Warning, "released with plugin v3.1.9");
    let mut checker = Checker::default();
    checker.plugin_tag = Some("v3.1.12".into());
    assert_eq!(checker.check(&old).findings, []);
    checker.plugin_tag = Some("v9".into());
    assert!(checker.check(&old).passed());
    assert!(checker.check(&old).findings[0].cause.contains("v9 is unknown"));
}

#[test]
fn the_operators_traps_are_named() {
    let job = parse(&job(Stack::Tcpxo).manifest().unwrap());
    let (launcher, containers) =
        (format!("{LAUNCHER}/spec/containers/0"), format!("{WORKER}/spec/containers"));
    let pod = parse(TCPXO_POD);

    // Google's pod as the worker: the sidecar is first, and the variables are in `env`.
    let mut naive = job.clone();
    *naive.pointer_mut(WORKER).unwrap() =
        json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
    naive.pointer_mut(&launcher).unwrap()["args"] = json!(["-np", "24", "train"]);
    for (severity, words) in [
        (Error, "not the first"),
        (Error, "lack 23"),
        (Warning, "sshd does not pass"),
        (Error, "24 ranks"),
        (Warning, "MPI's own traffic"),
    ] {
        finding(&naive.to_string(), severity, words);
    }

    // The launcher's `env` reaches the ranks of Open MPI only by name, and those of MPICH unasked.
    let env = &pod["spec"]["containers"][1]["env"];
    let by_name: Vec<_> =
        env.as_array().unwrap().iter().flat_map(|v| [json!("-x"), v["name"].clone()]).collect();
    let container = |args| json!({ "name": "a", "command": ["mpirun"], "args": args, "env": env });
    assert!(check(&with(&job, &launcher, container(by_name))).passed());
    let unasked = with(&job, &launcher, container(vec![]));
    finding(&unasked, Error, "lack 23");
    assert_clean(&edit(&unasked, "OpenMPI", "MPICH"));

    let source = "export NCCL_LIB_DIR=/usr/local/nvidia/lib64; . $NCCL_LIB_DIR/nccl-env-profile.sh";
    let mpirun = "mpirun --mca btl_tcp_if_include eth0 -x NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY=/dev/aperture_devices";
    let bash = |script: String| {
        with(&job, &launcher, json!({ "name": "a", "command": ["bash", "-c", script] }))
    };
    assert_clean(&bash(format!("{mpirun} bash -c '{source}; train'")));
    finding(&bash(format!("{source}; {mpirun} train")), Error, "only on GPU nodes");
    finding(
        &bash(format!("{mpirun} train -x LD_LIBRARY_PATH=/usr/local/nvidia/lib64")),
        Error,
        "LD_LIBRARY_PATH",
    );
    finding(&bash("./launch".into()), Warning, "the launcher's own program");

    finding(&with(&job, "/metadata/name", json!("a.b")), Error, "host names");
    finding(&without(&job, "/spec/mpiReplicaSpecs/Launcher"), Error, "no containers");
    finding(&with(&job, "/spec/mpiReplicaSpecs/Launcher/replicas", json!(2)), Error, "launchers");
    finding(
        &with(&job, &launcher, job.pointer(&containers).unwrap()[0].clone()),
        Warning,
        "runs no rank",
    );
}

#[test]
fn network_objects_are_checked() {
    let networks = &setup(Stack::Tcpx).files().unwrap().files[1].text;
    assert_clean(networks);
    assert_clean(&format!("{networks}---\n{TCPX_POD}").replace("vpc2", "second"));
    let cases = [
        ("type: Device", "type: L3", Error, "type"),
        ("NetDevice", "RDMA", Error, "device mode"),
        ("vpcSubnet:", "subnet:", Error, "vpcSubnet"),
        ("group: networking.gke.io", "group: gke.io", Error, "group"),
        ("name: vpc1", "name: other", Warning, "not in this file"),
    ];
    for (from, to, severity, words) in cases {
        finding(&edit(networks, from, to), severity, words);
    }
}
