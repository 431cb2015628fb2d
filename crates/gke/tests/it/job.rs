use std::fs;
use std::process::Command;

use headspan_gke::{Job, Stack};
use serde_json::{Value, json};

use crate::support::*;

/// The launcher's arguments as Kubernetes hands them to `mpirun`.
pub(crate) fn mpirun_args(job: &Value) -> Vec<String> {
    let written = strings(&job.pointer(LAUNCHER).unwrap()["spec"]["containers"][0]["args"]);
    assert!(
        written.iter().all(|word| !word.replace("$$", "").contains('$')),
        "a `$` could be expanded"
    );
    written.iter().map(|word| word.replace("$$", "$")).collect()
}

#[test]
fn generated_jobs_pass_the_check() {
    for &stack in Stack::ALL {
        for nodes in [1, 2, 100] {
            assert_clean(
                &Job::new(stack, nodes, "localhost:5000/a@sha256:0123").manifest().unwrap(),
            );
        }
        let report = check(&full_job(stack).manifest().unwrap());
        assert!(report.passed() && report.findings.len() == 1, "{report:#?}");
        assert!(report.findings[0].cause.contains("placement group"));
    }
}

#[test]
fn the_plugin_tag_chooses_the_sidecar_and_the_variables() {
    let cases = [
        (Stack::Tcpx, "v3.1.12", ":v2.0.15", "NCCL_ALGO=Ring,Tree\n"),
        (Stack::Tcpxo, "v1.0.8-1", ":v1.0.14", "NCCL_PROTO=Simple\n"),
        (Stack::Tcpxo, "v1.0.11", ":v1.0.17", "NCCL_DYNAMIC_CHUNK_SIZE=524288\n"),
        (Stack::Tcpxo, "v1.0.12", ":v1.0.18", "NCCL_NVLSTREE_MAX_CHUNKSIZE=131072\n"),
    ];
    for (stack, plugin, sidecar, variable) in cases {
        let mut job = job(stack);
        job.plugin_tag = Some(plugin.into());
        let manifest = job.manifest().unwrap();
        assert!(manifest.contains(sidecar) && manifest.contains(variable), "{manifest}");
        assert_clean(&manifest);
    }
}

#[test]
fn the_default_is_an_all_gather_on_nccl_with_a_rank_on_each_gpu() {
    let line = mpirun_args(&parse(&job(Stack::Tcpx).manifest().unwrap())).join(" ");
    for part in [
        "-np 16 ",
        "-x NCCL_DEBUG=INFO ",
        "headspan bench collective all_gather --device cuda --comm nccl -b 1M -e 512M ",
    ] {
        assert!(line.contains(part), "{line}");
    }
}

#[test]
fn options_reach_the_worker_and_the_token_stays_in_its_secret() {
    let job = parse(&full_job(Stack::Tcpx).manifest().unwrap());
    let worker = &job.pointer(WORKER).unwrap()["spec"];
    assert_eq!(worker["nodeSelector"]["topology.kubernetes.io/zone"], "us-central1-c");
    assert_eq!(worker["nodeSelector"]["cloud.google.com/gke-placement-group"], "close");
    assert_eq!(worker["nodeSelector"]["cloud.google.com/gke-spot"], "true");
    assert_eq!(worker["volumes"][5]["persistentVolumeClaim"]["claimName"], "weights");
    assert_eq!(worker["containers"][0]["volumeMounts"][2]["mountPath"], "/models");
    assert_eq!(
        job.pointer(LAUNCHER).unwrap()["spec"]["containers"][0]["env"],
        json!([{ "name": "HF_TOKEN", "valueFrom": { "secretKeyRef": { "name": "hub", "key": "token" } } }])
    );
    let args = mpirun_args(&job);
    assert!(args.windows(2).any(|pair| pair == ["-x", "HF_TOKEN"]));
    assert!(args.ends_with(&AWKWARD.map(String::from)));
}

#[test]
fn a_library_path_keeps_the_plugins_folder() {
    let mut job = job(Stack::Tcpxo);
    job.env = vec![("LD_LIBRARY_PATH".into(), "/opt/nccl".into())];
    let manifest = job.manifest().unwrap();
    assert!(manifest.contains("LD_LIBRARY_PATH=/opt/nccl:/usr/local/nvidia/lib64\n"));
    assert_clean(&manifest);
}

#[test]
fn bad_options_are_refused_by_name() {
    type Change = fn(&mut Job, String);
    let refusal = |change: Change, value: &str| {
        let mut job = job(Stack::Tcpxo);
        change(&mut job, value.into());
        job.manifest().unwrap_err().to_string()
    };
    let names: [(&str, Change); 11] = [
        ("job name", |job, text| job.name = text),
        ("image", |job, text| job.image = text),
        ("namespace", |job, text| job.namespace = Some(text)),
        ("zone", |job, text| job.zone = Some(text)),
        ("placement group", |job, text| job.placement_group = Some(text)),
        ("plugin tag", |job, text| job.plugin_tag = Some(text)),
        ("sidecar tag", |job, text| job.sidecar_tag = Some(text)),
        ("model volume", |job, text| job.model_volume = Some(text)),
        ("token secret", |job, text| job.token_secret = Some(text)),
        ("token key", |job, text| job.token_key = text),
        ("variable", |job, text| job.env = vec![(text, "1".into())]),
    ];
    for (option, change) in names {
        for value in ["a b", "a'b", "a\"b", "$(id)", "a\nb", ""] {
            assert!(
                refusal(change, value).starts_with(&format!("invalid {option} ")),
                "{option}: {value}"
            );
        }
    }
    let others: [(Change, &str, &str); 9] = [
        (|job, _| job.nodes = 0, "", "node count"),
        (|job, _| job.nodes = u32::MAX, "", "node count"),
        (names[0].1, &"a".repeat(55), "at most 54"),
        (names[3].1, "us-central1", "zone"),
        (names[5].1, "v1.0.99", "sidecar tag too"),
        (names[10].1, "HF_TOKEN", "Secret"),
        (names[10].1, "NCCL_PROTO", "prescribes"),
        (|job, text| job.command = vec![text], "--help", "a program"),
        (|job, text| job.command = vec!["echo".into(), text], ":", "mpirun"),
    ];
    for (change, value, words) in others {
        assert!(refusal(change, value).contains(words), "{value}");
    }
    assert!(!refusal(names[8].1, "hf_NotARealToken").contains("NotAReal"));
}

#[test]
#[ignore = "needs mpirun"]
fn needs_mpi_the_rank_gets_the_variables_and_the_arguments_untouched() {
    let mut job = full_job(Stack::Tcpx);
    let script = r#"printf '%s\0' "$NCCL_GPUDIRECTTCPX_TX_BINDINGS" "$NOTE" "$HF_TOKEN" "$@""#;
    job.command.splice(..2, ["sh", "-c", script, "sh"].map(String::from));
    let mut args = mpirun_args(&parse(&job.manifest().unwrap()));
    // One rank on this machine's loopback interface, and on whichever CPUs it has.
    let taskset = args.iter().position(|word| word == "taskset").unwrap();
    args.drain(taskset..taskset + 3);
    let local = args.iter().map(|word| match word.as_str() {
        "16" => "1",
        "eth0" => "lo",
        word => word,
    });
    // Like sshd, the agent passes on no environment.
    let folder = tempfile::tempdir().unwrap();
    let agent = r#"shift; echo "$*" >"$0.log"; exec env -i PATH="$PATH" sh -c "$*""#;
    fs::write(folder.path().join("agent"), agent).unwrap();
    let output = Command::new("mpirun")
        .args(["--timeout", "60", "--host", "127.0.0.2", "--mca", "plm_rsh_agent", "sh agent"])
        .args(local)
        .env("HF_TOKEN", "s3cret")
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let remote_command = fs::read_to_string(folder.path().join("agent.log")).unwrap();
    assert!(!remote_command.contains("s3cret"), "{remote_command}");
    let bindings = "eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177";
    let expected = [&[bindings, AWKWARD[2], "s3cret"][..], &AWKWARD].concat();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap().split_terminator('\0').collect::<Vec<_>>(),
        expected
    );
}
