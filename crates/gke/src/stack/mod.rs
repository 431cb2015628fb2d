//! Everything that Google prescribes for the two stacks, as data. The generators and the checker
//! read it here and nowhere else.

mod tcpx;
mod tcpxo;

use std::{fmt, str::FromStr};

use crate::Error;

/// A GPUDirect networking stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stack {
    /// GPUDirect-TCPX, on A3 High machines.
    Tcpx,
    /// GPUDirect-TCPXO, on A3 Mega machines.
    Tcpxo,
}

impl Stack {
    /// Every stack.
    pub const ALL: &[Self] = &[Self::Tcpx, Self::Tcpxo];

    /// Its name in lower case, as it is displayed and parsed.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied()
    }

    pub(crate) fn facts(self) -> &'static Facts {
        match self {
            Self::Tcpx => &tcpx::FACTS,
            Self::Tcpxo => &tcpxo::FACTS,
        }
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Stack {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = Self::all().find(|stack| stack.name().eq_ignore_ascii_case(text));
        named.ok_or_else(|| Error::invalid("stack", text, "expected tcpx or tcpxo"))
    }
}

pub(crate) const GPUS_PER_NODE: u32 = 8;
pub(crate) const GPU_RESOURCE: &str = "nvidia.com/gpu";
pub(crate) const CONTROL_NIC: &str = "eth0";
pub(crate) const DEFAULT_NETWORK: &str = "default";
pub(crate) const NETWORK_GROUP: &str = "networking.gke.io";
/// Where a container finds the driver, NCCL and the plugin.
pub(crate) const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
pub(crate) const SHARED_MEMORY: &str = "/dev/shm";
pub(crate) const DRIVER_VERSION: &str = "latest";
pub(crate) const OLDEST_GKE: &str = "1.31.1-gke.1621000";
/// Names the file that the plugin holds the environment against, and so chooses among a release's profiles.
pub(crate) const PROFILE_VARIABLE: &str = "NCCL_SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE";
/// The rank count of Google's published all-gather runs.
pub(crate) const PUBLISHED_RANKS: u64 = 16;

/// The MCA parameters that keep Open MPI's own traffic off the GPU interfaces.
pub(crate) const MPI_PARAMETERS: [(&str, &str); 3] =
    [("btl", "tcp,self"), ("btl_tcp_if_include", CONTROL_NIC), ("oob_tcp_if_include", CONTROL_NIC)];

/// Node selector keys.
pub(crate) mod selector {
    pub(crate) const ACCELERATOR: &str = "cloud.google.com/gke-accelerator";
    pub(crate) const DRIVER: &str = "cloud.google.com/gke-gpu-driver-version";
    pub(crate) const MACHINE: &str = "node.kubernetes.io/instance-type";
    pub(crate) const PLACEMENT_GROUP: &str = "cloud.google.com/gke-placement-group";
    pub(crate) const SPOT: &str = "cloud.google.com/gke-spot";
    pub(crate) const ZONE: &str = "topology.kubernetes.io/zone";
    /// Keys that ask for something which GPUDirect cannot be combined with.
    pub(crate) const EXCLUDED: [(&str, &str); 3] = [
        ("cloud.google.com/gke-gpu-partition-size", "multi-instance GPUs"),
        ("cloud.google.com/gke-gpu-sharing-strategy", "GPU time-sharing or MPS"),
        ("cloud.google.com/gke-nccl-fastsocket", "NCCL FastSocket"),
    ];
}

/// Pod annotation keys.
pub(crate) mod annotation {
    pub(crate) const DEFAULT_INTERFACE: &str = "networking.gke.io/default-interface";
    pub(crate) const INTERFACES: &str = "networking.gke.io/interfaces";
    /// Followed by the name of the container that gets the devices.
    pub(crate) const DEVICES: &str = "devices.gke.io/container.";
    /// Ours: the plugin release that a job's variables were chosen for.
    pub(crate) const PLUGIN: &str = "headspan/gpudirect-plugin";
}

/// What the setup script applies.
pub(crate) mod upstream {
    pub(crate) const REPOSITORY: &str =
        "https://raw.githubusercontent.com/GoogleCloudPlatform/container-engine-accelerators";
    /// The commit whose installers deploy each stack's `pinned_plugin`.
    pub(crate) const REVISION: &str = "992db81257553607f1477945f1b3219632991829";
    pub(crate) const INJECTOR: &str = "nri_device_injector/nri-device-injector-autopilot.yaml";
    pub(crate) const NAMESPACE: &str = "gpudirect-system";
    pub(crate) const MPI_OPERATOR: &str = "https://raw.githubusercontent.com/kubeflow/mpi-operator/v0.8.2/deploy/v2beta1/mpi-operator.yaml";
}

/// One stack.
pub(crate) struct Facts {
    pub(crate) name: &'static str,
    pub(crate) machine_type: &'static str,
    pub(crate) accelerator: &'static str,
    /// Interfaces beside the control one, each on a VPC of its own.
    pub(crate) gpu_nics: usize,
    /// The oldest GKE version that every source supports.
    pub(crate) supported_gke: &'static str,
    /// The first patch that works, for each later minor version that has one.
    pub(crate) gke_floors: &'static [&'static str],
    /// The installer's path in the upstream repository.
    pub(crate) installer: &'static str,
    pub(crate) plugin_image: &'static str,
    pub(crate) pinned_plugin: &'static str,
    /// Oldest first.
    pub(crate) releases: &'static [Release],
    pub(crate) sidecar: Sidecar,
    pub(crate) volumes: &'static [Volume],
    /// The variables that every release wants.
    pub(crate) variables: &'static [Variable],
    /// Only this stack has variables that start so.
    pub(crate) variable_prefix: &'static str,
    /// The scripts that the installer puts in [`LIBRARY_DIR`] to set the variables.
    pub(crate) profile_scripts: &'static [&'static str],
    /// The CPUs on which Google runs its ranks, away from those that serve the network.
    pub(crate) rank_cpus: &'static str,
    /// How the name in NCCL's `Using network` line starts.
    pub(crate) nccl_network: &'static str,
    /// Google's all-gather on [`PUBLISHED_RANKS`]: MiB, then GB/s of bus bandwidth out of place and in place.
    pub(crate) all_gather: &'static [(u64, f64, f64)],
}

/// A plugin, and the sidecar and variables that go with it.
pub(crate) struct Release {
    pub(crate) plugin: &'static str,
    pub(crate) sidecar: &'static str,
    /// The alternative sets of further variables. The first is the default.
    pub(crate) profiles: &'static [&'static [Variable]],
    /// Flags that this sidecar no longer takes.
    pub(crate) retired_flags: &'static [&'static str],
}

/// The container that manages the GPUs' receive buffers.
pub(crate) struct Sidecar {
    pub(crate) name: &'static str,
    pub(crate) image: &'static str,
    pub(crate) command: &'static [&'static str],
    pub(crate) args: &'static [&'static str],
    /// The parts of the command line that it cannot work without.
    pub(crate) essentials: &'static [&'static str],
    pub(crate) capabilities: &'static [&'static str],
    pub(crate) requests: &'static [(&'static str, &'static str)],
    /// The devices that it needs beside the GPUs'.
    pub(crate) extra_devices: &'static [&'static str],
    pub(crate) startup_seconds: u32,
}

/// A volume, and where each container mounts it.
pub(crate) struct Volume {
    pub(crate) name: &'static str,
    /// `None` for an `emptyDir`.
    pub(crate) host_path: Option<&'static str>,
    pub(crate) in_sidecar: Option<&'static str>,
    pub(crate) in_workload: Option<&'static str>,
    /// What the mount is needed for.
    pub(crate) purpose: &'static str,
}

const LIBRARIES: Volume = Volume {
    name: "libraries",
    host_path: Some("/home/kubernetes/bin/nvidia/lib64"),
    in_sidecar: Some(LIBRARY_DIR),
    in_workload: None,
    purpose: "load the NVIDIA driver's libraries",
};
const SYS: Volume = Volume {
    name: "sys",
    host_path: Some("/sys"),
    in_sidecar: Some("/hostsysfs"),
    in_workload: None,
    purpose: "configure the network interfaces",
};
const PROC_SYS: Volume = Volume {
    name: "proc-sys",
    host_path: Some("/proc/sys"),
    in_sidecar: Some("/hostprocsysfs"),
    in_workload: None,
    purpose: "tune the node's network settings",
};

/// An environment variable of the ranks.
pub(crate) struct Variable {
    pub(crate) name: &'static str,
    /// The accepted values. The first is the one to generate; none means that it should be unset.
    pub(crate) values: &'static [&'static str],
    pub(crate) required: bool,
    /// Whether a profile script sets it.
    pub(crate) scripted: bool,
}

const fn set(name: &'static str, values: &'static [&'static str]) -> Variable {
    Variable { name, values, required: true, scripted: true }
}

const fn unset(name: &'static str) -> Variable {
    Variable { required: false, ..set(name, &[]) }
}

impl Facts {
    /// The release of a plugin tag, where we know it.
    pub(crate) fn release(&self, plugin: &str) -> Option<&'static Release> {
        self.releases.iter().find(|release| release.plugin == plugin)
    }

    /// The release to go by for a plugin tag: an unknown one is probably newer than all of ours.
    pub(crate) fn nearest_release(&self, plugin: &str) -> &'static Release {
        self.release(plugin).unwrap_or(&self.releases[self.releases.len() - 1])
    }

    /// The release that a sidecar belongs to: the last whose own sidecar is no newer.
    pub(crate) fn release_of_sidecar(&self, tag: &str) -> Option<&'static Release> {
        let numbers = |tag: &str| -> Option<Vec<u32>> {
            tag.strip_prefix('v')?.split(['.', '_', '-']).map(|part| part.parse().ok()).collect()
        };
        let tag = Some(numbers(tag)?);
        self.releases
            .iter()
            .rfind(|release| numbers(release.sidecar) <= tag)
            .or(self.releases.first())
    }

    /// Each interface of a pod, the control one first, and the conventional name of its network.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = (String, String)> {
        let gpu_nics = (1..=self.gpu_nics).map(|n| (format!("eth{n}"), network_name(n)));
        [(CONTROL_NIC.to_owned(), DEFAULT_NETWORK.to_owned())].into_iter().chain(gpu_nics)
    }

    /// The devices that the injector must give to the sidecar.
    pub(crate) fn devices(&self) -> impl Iterator<Item = String> {
        let shared = ["/dev/nvidiactl", "/dev/nvidia-uvm"].iter().chain(self.sidecar.extra_devices);
        (0..GPUS_PER_NODE).map(|n| format!("/dev/nvidia{n}")).chain(shared.map(|&path| path.into()))
    }
}

/// The name of the `Network` and the `GKENetworkParamSet` behind GPU interface `n`, counted from 1.
pub(crate) fn network_name(n: usize) -> String {
    format!("vpc{n}")
}
