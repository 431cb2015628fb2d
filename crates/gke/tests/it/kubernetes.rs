//! The generated objects before a real API server that holds the published CRDs.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use headspan_gke::Stack;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::job::mpirun_args;
use crate::support::*;

/// Generous, since the server takes several seconds of CPU time to start.
const STARTUP: Duration = Duration::from_secs(180);

/// `etcd` and `kube-apiserver` on loopback, which end when this is dropped.
struct Cluster {
    servers: Vec<Child>,
    url: String,
    folder: TempDir,
}

impl Cluster {
    fn start() -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [client, peer, port] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let url = format!("https://127.0.0.1:{port}");
        let mut cluster = Self { servers: Vec::new(), url, folder: tempfile::tempdir().unwrap() };
        cluster.write("tokens.csv", &format!("{},admin,1,system:masters\n", cluster.token()));
        cluster.write("kubeconfig", "");

        let (client, peer) =
            (format!("http://127.0.0.1:{client}"), format!("http://127.0.0.1:{peer}"));
        cluster.serve("etcd", &format!(
            "--data-dir=data --unsafe-no-fsync --listen-client-urls={client} --advertise-client-urls={client} \
             --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        ));
        // The key that the server makes for its own certificate signs the service accounts too.
        cluster.serve("kube-apiserver", &format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --cert-dir=certs \
             --service-account-key-file=certs/apiserver.key --service-account-signing-key-file=certs/apiserver.key \
             --service-account-issuer=headspan --token-auth-file=tokens.csv --authorization-mode=RBAC \
             --disable-admission-plugins=ServiceAccount"
        ));
        let deadline = Instant::now() + STARTUP;
        while cluster.kubectl(&["get", "namespace", "default"]).is_err() {
            let running =
                cluster.servers.iter_mut().all(|server| server.try_wait().unwrap().is_none());
            let log = fs::read_to_string(cluster.folder.path().join("log")).unwrap();
            assert!(running && Instant::now() < deadline, "the cluster did not start:\n{log}");
            std::thread::sleep(Duration::from_secs(1));
        }
        cluster
    }

    /// The folder's random name.
    fn token(&self) -> &str {
        self.folder.path().file_name().unwrap().to_str().unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn serve(&mut self, program: &str, flags: &str) {
        let log =
            File::options().create(true).append(true).open(self.folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.args(flags.split(' ')).current_dir(&self.folder).stdout(Stdio::null()).stderr(log);
        self.servers.push(command.spawn().unwrap());
    }

    /// Standard output on success, and standard error otherwise.
    fn kubectl(&self, args: &[&str]) -> Result<String, String> {
        let output = Command::new("kubectl")
            .args([
                "--kubeconfig=kubeconfig",
                "--cache-dir=cache",
                "--certificate-authority=certs/apiserver.crt",
            ])
            .args(["--request-timeout=60s", "--server", &self.url, "--token", self.token()])
            .args(args)
            .current_dir(&self.folder)
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    /// What the server would store for a manifest.
    fn admit(&self, manifest: &str) -> Result<Value, String> {
        self.write("manifest.yaml", manifest);
        let flags =
            ["apply", "--dry-run=server", "--validate=strict", "-o=json", "-f=manifest.yaml"];
        self.kubectl(&flags).map(|stored| stored.parse().unwrap())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for server in self.servers.iter_mut().rev() {
            let _ = server.kill().and_then(|()| server.wait());
        }
    }
}

#[test]
#[ignore = "needs etcd, kube-apiserver, kubectl and HEADSPAN_CRDS"]
fn needs_kubernetes_needs_crds_the_api_server_accepts_every_object() {
    let crds =
        fs::canonicalize(std::env::var_os("HEADSPAN_CRDS").expect("HEADSPAN_CRDS is not set"))
            .unwrap();
    let cluster = Cluster::start();
    cluster.kubectl(&["apply", "--server-side", "-f", crds.to_str().unwrap()]).unwrap();
    // `kubectl wait` fails at once on a definition that has no conditions yet.
    let deadline = Instant::now() + STARTUP;
    let established = ["wait", "--for=condition=Established", "--timeout=60s", "crd", "--all"];
    while let Err(error) = cluster.kubectl(&established) {
        assert!(Instant::now() < deadline, "{error}");
        std::thread::sleep(Duration::from_secs(1));
    }
    let assert_unknown = |manifest: &str, field: &str| {
        let error = cluster.admit(&edit(manifest, field, &format!("{field}x"))).unwrap_err();
        assert!(error.contains("unknown field") && error.contains(&format!("{field}x")), "{error}");
    };

    for (stack, nics) in [(Stack::Tcpx, 4), (Stack::Tcpxo, 8)] {
        let networks = &setup(stack).files().unwrap().files[1].text;
        assert_eq!(cluster.admit(networks).unwrap()["items"].as_array().unwrap().len(), 2 * nics);
        assert_unknown(networks, "vpcSubnet");

        for job in [job(stack), full_job(stack)] {
            let manifest = job.manifest().unwrap();
            let stored = cluster.admit(&manifest).unwrap();
            assert!(mpirun_args(&stored).ends_with(&job.command));
            assert!(check(&stored.to_string()).passed());
            let pods = [("launcher", LAUNCHER), ("worker", WORKER)].map(|(name, template)| {
                let template = stored.pointer(template).unwrap();
                let metadata = json!({ "name": name, "annotations": template["metadata"]["annotations"] });
                let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] });
                pod.to_string()
            });
            assert_eq!(
                cluster.admit(&pods.join("\n")).unwrap()["items"].as_array().unwrap().len(),
                2
            );
            if job.command.is_empty() {
                assert_unknown(&manifest, "readinessProbe");
                assert_unknown(&pods[1], "nodeSelector");
            }
        }
    }
}
