//! Generates a Kubeflow `MPIJob`.

use serde_json::{Map, Value, json};

use crate::stack::{
    self, CONTROL_NIC, Facts, GPUS_PER_NODE, Release, Volume, annotation, selector,
};
use crate::{Error, Result, Stack, names, yaml};

/// Where the ranks find the model volume.
const MODEL_DIR: &str = "/models";
/// Where the CLI looks for the hub token.
const TOKEN_VARIABLE: &str = "HF_TOKEN";
/// The most nodes that a GKE Autopilot cluster has.
const MAX_NODES: u32 = 5000;
/// What Google's TCPX test requests. Autopilot's defaults would not even hold a model's files.
const WORKER_REQUESTS: [(&str, &str); 3] =
    [("cpu", "100"), ("memory", "200Gi"), ("ephemeral-storage", "2000Gi")];

/// An `MPIJob` with one rank on each GPU.
///
/// It differs from Google's example pods where the MPI operator demands it: the workload is the
/// first container, and the variables are on `mpirun`'s command line. Further variables may not
/// replace those that the stack prescribes. The hub token's value is in no manifest and on no
/// command line.
///
/// Each worker requests 100 CPUs, 200 GiB of memory and 2000 GiB of disk, as Google's TCPX test
/// does. Google has no example of GPUDirect with an `MPIJob`, or with a placement group, on
/// Autopilot.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Job {
    /// The stack that the cluster was set up for.
    pub stack: Stack,
    /// How many nodes, each with 8 GPUs.
    pub nodes: u32,
    /// An image with Open MPI, sshd and the program.
    pub image: String,
    /// The job's name.
    pub name: String,
    /// Its namespace; `kubectl`'s current one by default.
    pub namespace: Option<String>,
    /// The program and arguments of each rank, passed on untouched. Empty for the all-gather benchmark.
    pub command: Vec<String>,
    /// Further variables for the ranks.
    pub env: Vec<(String, String)>,
    /// The zone of the nodes.
    pub zone: Option<String>,
    /// The name of a compact placement group.
    pub placement_group: Option<String>,
    /// Whether to use spot nodes.
    pub spot: bool,
    /// The NCCL plugin that the cluster's installer deploys; that of [`Setup`](crate::Setup) by default.
    pub plugin_tag: Option<String>,
    /// The sidecar's tag; by default the one released with the plugin.
    pub sidecar_tag: Option<String>,
    /// A `PersistentVolumeClaim` to mount at `/models`, which also holds the hub cache.
    pub model_volume: Option<String>,
    /// The Secret that holds the hub token.
    pub token_secret: Option<String>,
    /// The token's key in that Secret.
    pub token_key: String,
    /// The port of the image's sshd.
    pub ssh_port: u16,
}

impl Job {
    /// The default [`name`](Self::name).
    pub const DEFAULT_NAME: &str = "headspan";
    /// The default [`token_key`](Self::token_key).
    pub const DEFAULT_TOKEN_KEY: &str = "token";
    /// The default [`ssh_port`](Self::ssh_port), which is that of this crate's Dockerfile.
    pub const DEFAULT_SSH_PORT: u16 = 2222;

    /// A job that runs the all-gather benchmark.
    pub fn new(stack: Stack, nodes: u32, image: impl Into<String>) -> Self {
        Self {
            stack,
            nodes,
            image: image.into(),
            name: Self::DEFAULT_NAME.into(),
            namespace: None,
            command: Vec::new(),
            env: Vec::new(),
            zone: None,
            placement_group: None,
            spot: false,
            plugin_tag: None,
            sidecar_tag: None,
            model_volume: None,
            token_secret: None,
            token_key: Self::DEFAULT_TOKEN_KEY.into(),
            ssh_port: Self::DEFAULT_SSH_PORT,
        }
    }

    /// The manifest, as YAML.
    pub fn manifest(&self) -> Result<String> {
        self.validate()?;
        let mut metadata = json!({ "name": self.name });
        if let Some(namespace) = &self.namespace {
            metadata["namespace"] = json!(namespace);
        }
        Ok(yaml::write(&json!({
            "apiVersion": "kubeflow.org/v2beta1",
            "kind": "MPIJob",
            "metadata": metadata,
            "spec": {
                "mpiImplementation": "OpenMPI",
                "slotsPerWorker": GPUS_PER_NODE,
                // GPU nodes take minutes to come up.
                "launcherCreationPolicy": "WaitForWorkersReady",
                // Workers never exit by themselves, and would keep their GPUs.
                "runPolicy": { "cleanPodPolicy": "Running", "backoffLimit": 1 },
                "mpiReplicaSpecs": {
                    // Under `OnFailure` the log of a failed launcher is deleted with its pod.
                    "Launcher": { "replicas": 1, "restartPolicy": "Never", "template": self.launcher() },
                    "Worker": { "replicas": self.nodes, "template": self.worker() },
                },
            },
        })))
    }

    fn facts(&self) -> &'static Facts {
        self.stack.facts()
    }

    fn plugin(&self) -> &str {
        self.plugin_tag.as_deref().unwrap_or(self.facts().pinned_plugin)
    }

    fn release(&self) -> &'static Release {
        self.facts().nearest_release(self.plugin())
    }

    fn validate(&self) -> Result<()> {
        let rule = format!("expected 1 to {MAX_NODES}");
        Error::require(
            (1..=MAX_NODES).contains(&self.nodes),
            "node count",
            &self.nodes.to_string(),
            &rule,
        )?;
        Error::require(self.ssh_port != 0, "ssh port", "0", "expected 1 to 65535")?;
        names::label("job name", &self.name, longest_name(self.nodes))?;
        names::image(&self.image)?;
        names::tag("plugin tag", self.plugin())?;
        names::tag("token key", &self.token_key)?;
        let check = |value: &Option<String>, rule: fn(&str) -> Result<()>| {
            value.as_deref().map_or(Ok(()), rule)
        };
        check(&self.namespace, names::namespace)?;
        check(&self.zone, names::zone)?;
        check(&self.placement_group, |name| {
            names::label("placement group", name, names::LABEL_LENGTH)
        })?;
        check(&self.sidecar_tag, |tag| names::tag("sidecar tag", tag))?;
        check(&self.model_volume, |claim| names::subdomain("model volume", claim))?;
        check(&self.token_secret, |name| {
            // The likeliest wrong value is the token itself, so the message must not repeat it.
            let rule = "give the name of a Kubernetes Secret, not the token";
            Error::require(names::subdomain("", name).is_ok(), "token secret", "(hidden)", rule)
        })?;
        let has_sidecar =
            self.sidecar_tag.is_some() || self.facts().release(self.plugin()).is_some();
        let rule = "the sidecar of this release is not known: give the sidecar tag too";
        Error::require(has_sidecar, "plugin tag", self.plugin(), rule)?;
        self.validate_command()?;
        self.env.iter().try_for_each(|(name, value)| self.validate_variable(name, value))
    }

    fn validate_command(&self) -> Result<()> {
        if let Some(program) = self.command.first() {
            let holds = !program.is_empty() && !program.starts_with('-');
            Error::require(holds, "command", program, "it must start with a program")?;
        }
        self.command.iter().try_for_each(|word| {
            let is_for_mpirun = matches!(&**word, ":" | "-mca" | "--mca" | "-gmca" | "--gmca");
            Error::require(!is_for_mpirun, "argument", word, "mpirun would take it for its own")?;
            Error::require(!word.contains('\0'), "argument", word, "it holds a NUL character")
        })
    }

    fn validate_variable(&self, name: &str, value: &str) -> Result<()> {
        let require = |holds, rule| Error::require(holds, "variable", name, rule);
        let mut prescribed = self.facts().variables.iter().chain(self.release().profiles[0]);
        require(names::is_variable(name), "use letters, digits and underscores")?;
        require(
            name != TOKEN_VARIABLE,
            "a token belongs in a Secret: name one as the token secret",
        )?;
        require(
            prescribed.all(|variable| variable.name != name),
            "the stack prescribes its value",
        )?;
        require(!value.contains('\0'), "its value holds a NUL character")
    }

    fn rank_command(&self) -> Vec<String> {
        if !self.command.is_empty() {
            return self.command.clone();
        }
        let largest = self.facts().all_gather.last().map_or(1, |&(mebibytes, ..)| mebibytes);
        let sweep = format!("-b 1M -e {largest}M -f 2 -w 5 -n 100 -c 1");
        let line =
            format!("headspan bench collective all_gather --device cuda --comm nccl {sweep}");
        line.split(' ').map(String::from).collect()
    }

    fn rank_variables(&self) -> Vec<(&str, String)> {
        let prescribed = self.facts().variables.iter().chain(self.release().profiles[0]);
        let mut variables: Vec<_> = prescribed
            .filter_map(|variable| Some((variable.name, (*variable.values.first()?).to_owned())))
            .collect();
        // At `INFO` NCCL names its network, which a benchmark's log must show. It would bury a model's reply.
        let is_benchmark =
            self.rank_command().windows(2).any(|pair| pair == ["bench", "collective"]);
        let mut defaults = vec![
            ("LD_LIBRARY_PATH", stack::LIBRARY_DIR),
            ("UCX_NET_DEVICES", CONTROL_NIC),
            ("NCCL_DEBUG", if is_benchmark { "INFO" } else { "WARN" }),
            ("NCCL_DEBUG_SUBSYS", "INIT,NET,ENV"),
        ];
        defaults.extend(self.model_volume.is_some().then_some(("HF_HOME", MODEL_DIR)));
        let given = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        for (name, value) in defaults.into_iter().chain(given) {
            variables.retain(|&(earlier, _)| earlier != name);
            let lacks_plugin =
                name == "LD_LIBRARY_PATH" && value.split(':').all(|dir| dir != stack::LIBRARY_DIR);
            let value =
                if lacks_plugin { format!("{value}:{}", stack::LIBRARY_DIR) } else { value.into() };
            variables.push((name, value));
        }
        variables
    }

    /// sshd gives each rank a fresh environment, so every variable travels on `mpirun`'s command line.
    fn launcher(&self) -> Value {
        let ranks = (self.nodes * GPUS_PER_NODE).to_string();
        let mut args = literal(["--allow-run-as-root", "-np", &ranks, "--bind-to", "none"]);
        for (name, value) in stack::MPI_PARAMETERS {
            args.extend(literal(["--mca", name, value]));
        }
        for (name, value) in self.rank_variables() {
            args.extend(literal(["-x", &format!("{name}={value}")]));
        }
        let mut container =
            json!({ "name": "launcher", "image": self.image, "command": ["mpirun"] });
        if let Some(secret) = &self.token_secret {
            // Without a value, `-x` forwards the launcher's own, and not on a command line.
            args.extend(literal(["-x", TOKEN_VARIABLE]));
            let source = json!({ "secretKeyRef": { "name": secret, "key": self.token_key } });
            container["env"] = json!([{ "name": TOKEN_VARIABLE, "valueFrom": source }]);
        }
        args.extend(literal(["taskset", "-c", self.facts().rank_cpus]));
        args.extend(literal(self.rank_command().iter().map(String::as_str)));
        container["args"] = json!(args);
        json!({ "spec": { "containers": [container] } })
    }

    fn worker(&self) -> Value {
        let mut volumes: Vec<_> = self.facts().volumes.iter().map(volume).collect();
        let mut mounts = self.mounts(|volume| volume.in_workload);
        volumes.push(json!({ "name": "shared-memory", "emptyDir": { "medium": "Memory", "sizeLimit": "1Gi" } }));
        mounts.push(json!({ "name": "shared-memory", "mountPath": stack::SHARED_MEMORY }));
        if let Some(claim) = &self.model_volume {
            volumes
                .push(json!({ "name": "models", "persistentVolumeClaim": { "claimName": claim } }));
            mounts.push(json!({ "name": "models", "mountPath": MODEL_DIR }));
        }
        let workload = json!({
            "name": "worker",
            "image": self.image,
            // The plugin opens many sockets, and the ranks inherit sshd's limit.
            "command": literal(["/bin/sh", "-c", "ulimit -n \"$(ulimit -H -n)\"; exec /usr/sbin/sshd -D -e"]),
            "readinessProbe": {
                "tcpSocket": { "port": self.ssh_port },
                // The sidecar starts second, and has no probe of its own.
                "initialDelaySeconds": 2 * self.facts().sidecar.startup_seconds,
            },
            "resources": {
                "limits": { stack::GPU_RESOURCE: GPUS_PER_NODE },
                "requests": strings(WORKER_REQUESTS),
            },
            "volumeMounts": mounts,
        });
        json!({
            "metadata": { "annotations": self.annotations() },
            "spec": {
                "nodeSelector": self.node_selector(),
                // The operator gives its ssh keys to the first container only.
                "containers": [workload, self.sidecar()],
                "volumes": volumes,
            },
        })
    }

    /// Exactly Google's container, since Autopilot may admit its host paths on that condition.
    fn sidecar(&self) -> Value {
        let sidecar = &self.facts().sidecar;
        let tag = self.sidecar_tag.as_deref().unwrap_or(self.release().sidecar);
        let mut container = json!({
            "name": sidecar.name,
            "image": format!("{}:{tag}", sidecar.image),
            "imagePullPolicy": "Always",
            "command": sidecar.command,
            "securityContext": { "capabilities": { "add": sidecar.capabilities } },
            "volumeMounts": self.mounts(|volume| volume.in_sidecar),
        });
        if !sidecar.args.is_empty() {
            container["args"] = json!(sidecar.args);
        }
        if !sidecar.requests.is_empty() {
            container["resources"] =
                json!({ "requests": strings(sidecar.requests.iter().copied()) });
        }
        container
    }

    fn mounts(&self, path: fn(&Volume) -> Option<&'static str>) -> Vec<Value> {
        let mount =
            |volume: &Volume| Some(json!({ "name": volume.name, "mountPath": path(volume)? }));
        self.facts().volumes.iter().filter_map(mount).collect()
    }

    fn annotations(&self) -> Value {
        let facts = self.facts();
        let interface =
            |(name, network)| format!("  {}", json!({ "interfaceName": name, "network": network }));
        let interfaces: Vec<_> = facts.interfaces().map(interface).collect();
        let devices: String = facts.devices().map(|path| format!("- path: {path}\n")).collect();
        json!({
            annotation::DEFAULT_INTERFACE: CONTROL_NIC,
            annotation::INTERFACES: format!("[\n{}\n]\n", interfaces.join(",\n")),
            format!("{}{}", annotation::DEVICES, facts.sidecar.name): devices,
            annotation::PLUGIN: self.plugin(),
        })
    }

    fn node_selector(&self) -> Map<String, Value> {
        let labels = [
            (selector::ACCELERATOR, Some(self.facts().accelerator)),
            (selector::DRIVER, Some(stack::DRIVER_VERSION)),
            (selector::ZONE, self.zone.as_deref()),
            (selector::PLACEMENT_GROUP, self.placement_group.as_deref()),
            (selector::SPOT, self.spot.then_some("true")),
        ];
        strings(labels.into_iter().filter_map(|(key, value)| Some((key, value?))))
    }
}

/// The operator makes a host name, `NAME-worker-INDEX`, from the job's name.
pub(crate) fn longest_name(workers: u32) -> usize {
    names::LABEL_LENGTH - format!("-worker-{}", workers.saturating_sub(1)).len()
}

fn volume(volume: &Volume) -> Value {
    match volume.host_path {
        Some(path) => json!({ "name": volume.name, "hostPath": { "path": path } }),
        None => json!({ "name": volume.name, "emptyDir": {} }),
    }
}

fn strings<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Map<String, Value> {
    pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}

/// Kubernetes expands `$(NAME)` in a container's command line, and turns `$$` into `$`.
fn literal<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    words.into_iter().map(|word| word.replace('$', "$$")).collect()
}
