//! The mistakes that copying Google's guide puts into a manifest.

use headspan_gke::Checker;
use headspan_gke::Severity::{Error, Warning};

use crate::support::*;

#[test]
fn a_comma_after_the_last_interface() {
    finding(&edit(TCPX_POD, "\"vpc4\"}", "\"vpc4\"},"), Error, "trailing comma");
}

#[test]
fn lost_indentation() {
    let flat: String = TCPX_POD
        .lines()
        .map(|line| format!("{}\n", line.strip_prefix("  ").unwrap_or(line)))
        .collect();
    assert_eq!(finding(&flat, Error, "`annotations`").fix, "indent it under `metadata:`");
    assert_eq!(finding(&flat, Error, "`containers`").fix, "indent it under `spec:`");
    assert!(!check(&edit(TCPX_POD, "        capabilities:", "capabilities:")).passed());
}

#[test]
fn missing_lines_and_placeholders() {
    finding(&edit(TCPXO_POD, "spec:\n", ""), Error, "is under `metadata`");
    finding(&edit(TCPXO_POD, "      env:\n", ""), Error, "among the mounts");
    finding(&cut(TCPXO_POD, "capabilities:", "volumeMounts:"), Error, "NET_ADMIN");
    for (before, placeholder) in [
        ("  containers:", "...\n"),
        ("  containers:", "  ...\n"),
        ("    - name: trainer", "    - ...\n"),
    ] {
        let report = check(&edit(TCPXO_POD, before, &format!("{placeholder}{before}")));
        let names_it = |fix: &str| fix.contains("...") || fix.contains("placeholder");
        assert!(
            !report.passed() && report.findings.iter().any(|f| names_it(&f.fix)),
            "{report:#?}"
        );
    }
}

fn with_plugin(pod: &str) -> String {
    let image = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/nccl-plugin-gpudirecttcpx-dev";
    edit(pod, "image: trainer", &format!("image: {image}:v1.0.15"))
}

#[test]
fn old_or_unfilled_sidecar_images() {
    for tag in ["v2.0.9", "v2.0.11"] {
        assert!(finding(&edit(TCPX_POD, "v2.0.12", tag), Warning, tag).fix.contains(":v2.0.12"));
    }
    assert!(
        finding(&edit(&with_plugin(TCPXO_POD), "v1.0.21", "v1.0.12"), Warning, "plugin v1.0.6")
            .fix
            .contains(":v1.0.21")
    );
    let image = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev:v1.0.21";
    finding(&edit(TCPXO_POD, image, "TCPXO_DAEMON_IMAGE"), Error, "TCPXO_DAEMON_IMAGE");
}

#[test]
fn libraries_mounted_one_level_off() {
    let off = edit(TCPXO_POD, "mountPath: /usr/local/nvidia/lib64", "mountPath: /usr/local/nvidia");
    finding(&off, Error, "nvidia/lib64/lib64");
    finding(
        &edit(TCPXO_POD, "bin/nvidia/lib64", "bin/nvidia"),
        Error,
        "`/home/kubernetes/bin/nvidia`",
    );
    let in_workload =
        "{name: nvidia, mountPath: /usr/local/nvidia}\n        - {name: shm, mountPath";
    finding(&edit(TCPXO_POD, "{name: shm, mountPath", in_workload), Error, "the workload sees");
}

#[test]
fn an_undeclared_socket_volume() {
    finding(
        &cut(TCPX_POD, "socket, emptyDir", "containers:"),
        Error,
        "`socket` is mounted but not declared",
    );
}

#[test]
fn quotes_inside_a_value() {
    finding(&edit(TCPX_POD, r#"value: "eth0""#, r#"value: "\"eth0\"""#), Error, "the quotes");
    finding(&edit(TCPX_POD, r#"value: "eth0""#, r#"value: '\"eth0\"'"#), Error, "the quotes");
}

#[test]
fn variables_as_a_list_of_strings() {
    let item = r#"{name: NCCL_CROSS_NIC, value: "0"}"#;
    assert!(
        finding(&edit(TCPX_POD, item, r#""NCCL_CROSS_NIC=0""#), Error, "no `name`")
            .fix
            .contains("value:")
    );
    finding(&edit(TCPX_POD, item, r#"name: "NCCL_CROSS_NIC=0""#), Error, "the variable's name");
    finding(&edit(TCPX_POD, item, r#""NCCL_CROSS_NIC=0","#), Error, "cannot be read");
}

#[test]
fn variables_of_an_older_plugin() {
    let older = "NCCL_ALGO, value: \"Ring,Tree\"}
        - {name: NCCL_NVLS_ENABLE, value: \"0\"}
        - {name: NCCL_DYNAMIC_CHUNK_SIZE, value: \"524288\"";
    let pod = edit(
        &edit(TCPXO_POD, "Simple,LL128", "Simple"),
        "NCCL_NVLSTREE_MAX_CHUNKSIZE, value: \"131072\"",
        older,
    );
    finding(&pod, Error, "NCCL_PROTO");
    finding(&pod, Error, "NCCL_NVLSTREE_MAX_CHUNKSIZE");

    let mut checker = Checker::default();
    checker.plugin_tag = Some("v1.0.6".into());
    let pod = edit(&pod, "v1.0.21", "v1.0.12");
    assert_eq!(checker.check(&pod).findings, []);

    // That sidecar tells the release, and had a command of its own.
    let pod = edit(&pod, "--num_hops=2", "--num_hops=2 --num_nics=8 --uid= --alsologtostderr");
    assert_clean(&pod);
    assert_eq!(check(&pod).checked[0].plugin_tag, "v1.0.6");
}

#[test]
fn retired_sidecar_flags() {
    let pod = edit(TCPXO_POD, "--num_hops=2", "--num_hops=2 --num_nics=8 --uid= --alsologtostderr");
    finding(&pod, Warning, "--num_nics, --uid, --alsologtostderr");
    assert!(check(&pod).passed());
}

#[test]
fn no_library_path_and_no_shared_memory() {
    finding(&cut(TCPXO_POD, "LD_LIBRARY_PATH", "NCCL_"), Warning, "LD_LIBRARY_PATH");
    finding(&edit(TCPXO_POD, "\"/usr/local/nvidia/lib64\"", "/lib"), Error, "LD_LIBRARY_PATH");
    finding(&cut(TCPXO_POD, "mountPath: /dev/shm", "aperture"), Warning, "/dev/shm");
}

#[test]
fn no_node_selector_and_no_variables() {
    for (pod, count) in [(TCPX_POD, "lack 18 variables"), (TCPXO_POD, "lack 23 variables")] {
        let bare = cut(&cut(pod, "nodeSelector:", "volumes:"), "env:", "resources:");
        for words in ["gke-accelerator", "gke-gpu-driver-version", count] {
            finding(&bare, Error, words);
        }
    }
}

#[test]
fn a_pod_that_idles_or_hides_its_variables_only_warns() {
    let bare = cut(TCPX_POD, "      env:", "resources:");
    for command in [
        "[/bin/sh, -c, 'service ssh restart; sleep infinity;']",
        "[bash, -c, 'while true; do sleep 60; done']",
        "[bash, -c, 'trap : TERM; sleep inf & wait']",
        "[tail, -f, /dev/null]",
        "[/usr/sbin/sshd, -De]",
        "[bash]",
        "[]",
        "[/tmp/start]",
        "[sh, -c, 'export $(cat nccl.env); train']",
    ] {
        let pod = edit(&bare, "[python, train.py]", command);
        assert!(check(&pod).passed(), "{command}");
        finding(&pod, Warning, "lack 18 variables");
    }
    finding(&edit(&bare, "[python, train.py]", "[sh, -c, 'sleep 9; train']"), Error, "lack 18");
}
