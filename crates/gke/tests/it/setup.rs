use std::fs;
use std::os::unix::fs::symlink;
use std::process::{Command, Output, Stdio};

use headspan_gke::{Setup, Stack};
use tempfile::TempDir;

use crate::support::setup;

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/stand-in.sh");

/// The generated files, in a folder where `gcloud` and `kubectl` are stand-ins.
struct Cloud(TempDir);

impl Cloud {
    fn new(setup: &Setup) -> Self {
        let folder = tempfile::Builder::new().prefix("a folder").tempdir().unwrap();
        for file in setup.files().unwrap().files {
            fs::write(folder.path().join(file.name), file.text).unwrap();
        }
        for tool in ["gcloud", "kubectl"] {
            symlink(STAND_IN, folder.path().join(tool)).unwrap();
        }
        fs::write(folder.path().join("names"), "").unwrap();
        Self(folder)
    }

    /// Runs a script, and gives the calls that it made other than those that only look.
    fn run(&self, line: &[&str], env: &[(&str, &str)]) -> (Output, Vec<String>) {
        let folder = self.0.path();
        fs::write(folder.join("calls"), "").unwrap();
        let output = Command::new("bash")
            .arg(folder.join(line[0]))
            .args(&line[1..])
            .env_clear()
            .env("PATH", format!("{}:/usr/bin:/bin", folder.display()))
            .env("STATE", folder)
            .envs(env.iter().copied())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let calls = fs::read_to_string(folder.join("calls"))
            .unwrap()
            .replace(folder.to_str().unwrap(), ".");
        let looks = |call: &&str| {
            [" list ", " describe ", " get ", "get-server-config"]
                .iter()
                .any(|verb| call.contains(verb))
        };
        (output, calls.lines().filter(|call| !looks(call)).map(String::from).collect())
    }

    #[track_caller]
    fn succeed(&self, line: &[&str]) -> Vec<String> {
        let (output, calls) = self.run(line, &[]);
        assert!(output.status.success(), "{output:?}");
        calls
    }

    /// Asserts that a script fails with these words, having changed nothing.
    #[track_caller]
    fn refuse(&self, line: &[&str], env: &[(&str, &str)], words: &str) {
        let (output, calls) = self.run(line, env);
        assert!(!output.status.success() && calls.is_empty(), "{calls:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}

#[test]
fn setup_makes_googles_calls_in_order() {
    for (stack, networks) in [(Stack::Tcpx, 4), (Stack::Tcpxo, 8)] {
        let per_network = (1..=networks).flat_map(|n| [
            format!("gcloud compute networks create gpu-net-{n} --project=my-project --subnet-mode=custom --mtu=8244"),
            format!("gcloud compute networks subnets create gpu-sub-{n} --project=my-project \
                     --network=gpu-net-{n} --region=us-central1 --range=192.168.{n}.0/24"),
            format!("gcloud compute firewall-rules create gpu-internal-{n} --project=my-project --network=gpu-net-{n} \
                     --action=ALLOW --rules=tcp:0-65535,udp:0-65535,icmp --source-ranges=192.168.0.0/16"),
        ]);
        let upstream = "https://raw.githubusercontent.com/GoogleCloudPlatform/container-engine-accelerators/\
                        992db81257553607f1477945f1b3219632991829";
        let rest = format!(
            "gcloud beta container clusters create-auto a3 --project=my-project --location=us-central1 \
               --cluster-version=1.33.5-gke.200 --enable-multi-networking --workload-policies=allow-net-admin
            gcloud container clusters get-credentials a3 --project=my-project --location=us-central1
            kubectl apply -f ./networks.yaml
            kubectl create ns gpudirect-system
            kubectl apply -f {upstream}/gpudirect-{stack}/nccl-{stack}-installer-autopilot.yaml
            kubectl apply -f {upstream}/nri_device_injector/nri-device-injector-autopilot.yaml
            kubectl apply --server-side -f \
              https://raw.githubusercontent.com/kubeflow/mpi-operator/v0.8.2/deploy/v2beta1/mpi-operator.yaml"
        );
        let expected: Vec<_> =
            per_network.chain(rest.lines().map(|line| line.trim().into())).collect();
        assert_eq!(Cloud::new(&setup(stack)).succeed(&["setup.sh"]), expected);
    }
}

#[test]
fn setup_resumes_after_a_failure_and_creates_nothing_twice() {
    let creations = |calls: Vec<String>| {
        calls.into_iter().filter(|call| call.contains(" create")).collect::<Vec<_>>()
    };
    let whole = Cloud::new(&setup(Stack::Tcpx)).succeed(&["setup.sh"]);
    for failing in ["create gpu-sub-2", "create-auto", "create ns", "injector"] {
        let cloud = Cloud::new(&setup(Stack::Tcpx));
        let (output, mut calls) = cloud.run(&["setup.sh"], &[("FAIL", failing)]);
        assert!(!output.status.success() && calls.pop().unwrap().contains(failing));
        calls.extend(cloud.succeed(&["setup.sh"]));
        assert_eq!(calls.last(), whole.last());
        assert_eq!(creations(calls), creations(whole.clone()));
    }
}

#[test]
fn setup_stops_before_creating_anything_for_an_impossible_cluster() {
    let mut setup = setup(Stack::Tcpx);
    let cloud = Cloud::new(&setup);
    cloud.refuse(&["setup.sh"], &[("DEFAULT_VERSION", "1.9.0-gke.1")], "older than");
    cloud.refuse(&["setup.sh"], &[("DEFAULT_VERSION", "1.35.1-gke.1396002")], "1.35.2-gke.1485000");
    fs::write(cloud.0.path().join("names"), "a3\n").unwrap();
    cloud.refuse(&["setup.sh"], &[("MULTI_NETWORKING", "")], "without multi-networking");
    setup.gke_version = Some("1.33.6-gke.10".into());
    Cloud::new(&setup).refuse(&["setup.sh"], &[], "does not offer");
    setup.gke_version = Some("1.33.6-gke.100".into());
    assert!(
        Cloud::new(&setup).succeed(&["setup.sh"])[12].contains("--cluster-version=1.33.6-gke.100 ")
    );
}

#[test]
fn teardown_asks_then_deletes_in_reverse_and_resumes() {
    let name =
        |call: &String| call.split(" --").next().unwrap().rsplit(' ').next().unwrap().to_owned();
    let cloud = Cloud::new(&setup(Stack::Tcpx));
    let created: Vec<_> = cloud.succeed(&["setup.sh"])[..13].iter().rev().map(name).collect();
    cloud.refuse(&["teardown.sh"], &[], "nothing was deleted");
    cloud.refuse(&["teardown.sh", "--yes"], &[("FAIL", " list ")], "cannot look");

    let (output, mut calls) = cloud.run(&["teardown.sh", "--yes"], &[("FAIL", "delete gpu-sub-3")]);
    assert!(!output.status.success() && calls.pop().is_some());
    calls.extend(cloud.succeed(&["teardown.sh", "--yes"]));
    assert_eq!(calls.iter().map(name).collect::<Vec<_>>(), created);
    assert!(cloud.succeed(&["teardown.sh", "--yes"]).is_empty());
}

#[test]
#[ignore = "needs shellcheck"]
fn needs_shellcheck_the_scripts_pass() {
    for &stack in Stack::ALL {
        let cloud = Cloud::new(&setup(stack));
        let output = Command::new("shellcheck")
            .args(["setup.sh", "teardown.sh", STAND_IN])
            .current_dir(&cloud.0)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[test]
fn names_ranges_and_versions_are_checked_first() {
    type Change = fn(&mut Setup, String);
    let outcome = |change: Change, value: &str| {
        let mut setup = setup(Stack::Tcpxo);
        change(&mut setup, value.into());
        setup.files().map(|files| files.warnings.concat()).map_err(|error| error.to_string())
    };
    let options: [(&str, Change, &[&str]); 8] = [
        ("project", |setup, text| setup.project = text, &["short", "My-Project", "a'b:my-project"]),
        ("region", |setup, text| setup.region = text, &["us-central1-a", "us"]),
        ("cluster name", |setup, text| setup.cluster = text, &["-a", "a-", "1a", &"a".repeat(41)]),
        ("prefix", |setup, text| setup.prefix = text, &["a_b", &"a".repeat(53)]),
        ("revision", |setup, text| setup.revision = text, &["../other"]),
        (
            "GKE version",
            |setup, text| setup.gke_version = Some(text),
            &["1.33", "1.31.1-gke.999999", "1.9.9-gke.9999999"],
        ),
        (
            "source range",
            |setup, text| setup.source_range = text,
            &["192.168.0.0", "192.168.0.1/16", "::/0"],
        ),
        (
            "subnet range",
            |setup, text| setup.subnet_ranges[0] = text,
            &["192.168.2.128/25", "192.168.0.0/16", "10.0.0.0/24", "192.168.1.0/30"],
        ),
    ];
    for (option, change, values) in options {
        for value in
            values.iter().chain(&["a b c d e", "it's-mine", "a\"b", "$(id)", "my-name\nid", ""])
        {
            assert!(
                outcome(change, value).unwrap_err().starts_with(&format!("invalid {option} ")),
                "{option}: {value}"
            );
        }
    }
    assert!(
        outcome(|setup, _| setup.subnet_ranges.truncate(4), "").unwrap_err().contains("needs 8")
    );
    for (option, value) in
        [(0, "example.com:my-project"), (3, &"a".repeat(52)), (5, "1.100.0-gke.1")]
    {
        assert_eq!(outcome(options[option].1, value), Ok(String::new()));
    }
    for (option, value, warning) in [
        (4, "master", "plugin"),
        (5, "1.31.1-gke.1621000", "2008000"),
        (6, "0.0.0.0/0", "not private"),
    ] {
        assert!(outcome(options[option].1, value).unwrap().contains(warning));
    }
}

#[test]
fn some_minor_versions_have_a_floor_of_their_own() {
    let is_taken = |stack, version: &str| {
        let mut setup = setup(stack);
        setup.gke_version = Some(version.into());
        setup.files().is_ok()
    };
    for (stack, below, floor) in [
        (Stack::Tcpx, "1.34.4-gke.1193000", "1.34.5-gke.1153000"),
        (Stack::Tcpx, "1.35.1-gke.1396002", "1.35.2-gke.1485000"),
        (Stack::Tcpxo, "1.32.1-gke.1000000", "1.32.2-gke.1489001"),
    ] {
        assert!(!is_taken(stack, below) && is_taken(stack, floor), "{below}");
        assert!(is_taken(stack, "1.33.0-gke.1") && is_taken(stack, "1.36.0-gke.1"));
    }
    assert!(is_taken(Stack::Tcpxo, "1.34.4-gke.1193000"));
}
