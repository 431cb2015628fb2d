//! GPUDirect-TCPXO.

use super::{
    CONTROL_NIC, Facts, LIBRARIES, PROC_SYS, PROFILE_VARIABLE, Release, SYS, Sidecar, Variable,
    Volume, set, unset,
};

const APERTURE_DEVICES: &str = "/dev/aperture_devices";

pub(super) static FACTS: Facts = Facts {
    name: "tcpxo",
    machine_type: "a3-megagpu-8g",
    accelerator: "nvidia-h100-mega-80gb",
    gpu_nics: 8,
    supported_gke: "1.31.1-gke.2008000",
    gke_floors: &["1.32.2-gke.1489001"],
    installer: "gpudirect-tcpxo/nccl-tcpxo-installer-autopilot.yaml",
    plugin_image: "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/nccl-plugin-gpudirecttcpx-dev",
    pinned_plugin: "v1.0.15",
    releases: &[
        release("v1.0.6", "v1.0.12", &[ORIGINAL], &[]),
        release("v1.0.7", "v1.0.13_1", &[ORIGINAL], &[]),
        release("v1.0.8-1", "v1.0.14", &[ORIGINAL], &[]),
        release("v1.0.9-1", "v1.0.15", &[WITH_LL128], &[]),
        release("v1.0.11", "v1.0.17", &[WITH_LL128], &[]),
        release("v1.0.12", "v1.0.18", &[CURRENT, SIMPLE], &["--uid", "--alsologtostderr"]),
        release("v1.0.14", "v1.0.20", &[CURRENT, SIMPLE], RETIRED_FLAGS),
        release("v1.0.15", "v1.0.21", &[CURRENT, SIMPLE], RETIRED_FLAGS),
    ],
    sidecar: Sidecar {
        name: "tcpxo-daemon",
        image: "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/tcpgpudmarxd-dev",
        command: &["/bin/sh", "-c"],
        args: &["set -ex\n\
                 chmod 755 /fts/entrypoint_rxdm_container.sh\n\
                 /fts/entrypoint_rxdm_container.sh --num_hops=2\n"],
        essentials: &["/fts/entrypoint_rxdm_container.sh", "--num_hops=2"],
        capabilities: &["NET_ADMIN", "NET_BIND_SERVICE"],
        requests: &[],
        extra_devices: &["/dev/dmabuf_import_helper"],
        startup_seconds: 30,
    },
    volumes: &[
        LIBRARIES,
        SYS,
        PROC_SYS,
        Volume {
            name: "aperture-devices",
            host_path: Some(APERTURE_DEVICES),
            in_sidecar: None,
            in_workload: Some(APERTURE_DEVICES),
            purpose: "reach the network interfaces' memory without being privileged",
        },
    ],
    variables: VARIABLES,
    variable_prefix: "NCCL_FASTRAK_",
    profile_scripts: &[
        "nccl-env-profile.sh",
        "nccl-env-profile-ll128.sh",
        "nccl-env-profile-simple.sh",
    ],
    rank_cpus: "32-63",
    nccl_network: "FasTrak",
    all_gather: &[
        (1, 3.12, 3.13),
        (2, 6.16, 6.31),
        (4, 11.85, 11.87),
        (8, 22.07, 22.23),
        (16, 38.45, 38.81),
        (32, 69.69, 70.26),
        (64, 88.19, 88.13),
        (128, 112.14, 112.72),
        (256, 140.92, 142.24),
        (512, 176.00, 176.44),
        (1024, 183.22, 180.78),
        (2048, 185.71, 186.45),
        (4096, 187.70, 187.37),
        (8192, 189.03, 188.73),
    ],
};

const RETIRED_FLAGS: &[&str] = &["--num_nics", "--uid", "--alsologtostderr"];

const fn release(
    plugin: &'static str,
    sidecar: &'static str,
    profiles: &'static [&'static [Variable]],
    retired_flags: &'static [&'static str],
) -> Release {
    Release { plugin, sidecar, profiles, retired_flags }
}

const VARIABLES: &[Variable] = &[
    set("NCCL_FASTRAK_CTRL_DEV", &[CONTROL_NIC]),
    set("NCCL_FASTRAK_IFNAME", &["eth1,eth2,eth3,eth4,eth5,eth6,eth7,eth8"]),
    set("NCCL_SOCKET_IFNAME", &[CONTROL_NIC]),
    set("NCCL_CROSS_NIC", &["0"]),
    set("NCCL_MIN_NCHANNELS", &["4"]),
    set("NCCL_TUNER_PLUGIN", &["libnccl-tuner.so"]),
    set("NCCL_P2P_NET_CHUNKSIZE", &["524288"]),
    set("NCCL_P2P_PCI_CHUNKSIZE", &["524288"]),
    set("NCCL_P2P_NVL_CHUNKSIZE", &["1048576"]),
    set("NCCL_FASTRAK_NUM_FLOWS", &["2"]),
    set("NCCL_FASTRAK_USE_SNAP", &["1"]),
    set("NCCL_FASTRAK_PLUGIN_ACCEPT_TIMEOUT_MS", &["600000"]),
    set("NCCL_FASTRAK_ENABLE_CONTROL_CHANNEL", &["0"]),
    set("NCCL_BUFFSIZE", &["8388608"]),
    set("CUDA_VISIBLE_DEVICES", &["0,1,2,3,4,5,6,7"]),
    set("NCCL_NET_GDR_LEVEL", &["PIX"]),
    set("NCCL_FASTRAK_ENABLE_HOTPATH_LOGGING", &["0"]),
    set("NCCL_FASTRAK_USE_LLCM", &["1"]),
    Variable { scripted: false, ..set("NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY", &[APERTURE_DEVICES]) },
];

const TUNER_CONFIG: Variable =
    set("NCCL_TUNER_CONFIG_PATH", &["/usr/local/nvidia/lib64/a3plus_tuner_config.textproto"]);
const GUEST_CONFIG: Variable =
    set(PROFILE_VARIABLE, &["/usr/local/nvidia/lib64/a3plus_guest_config.textproto"]);

const ORIGINAL: &[Variable] = &early_profile(&["Simple"]);
const WITH_LL128: &[Variable] = &early_profile(&["Simple,LL128"]);

const fn early_profile(protocols: &'static [&'static str]) -> [Variable; 7] {
    [
        set("NCCL_PROTO", protocols),
        set("NCCL_ALGO", &["Ring,Tree"]),
        set("NCCL_NVLS_ENABLE", &["0"]),
        unset("NCCL_NVLSTREE_MAX_CHUNKSIZE"),
        set("NCCL_DYNAMIC_CHUNK_SIZE", &["524288"]),
        TUNER_CONFIG,
        GUEST_CONFIG,
    ]
}

const CURRENT: &[Variable] = &[
    set("NCCL_PROTO", &["Simple,LL128"]),
    unset("NCCL_ALGO"),
    // The release notes set it, and the profile script does not.
    Variable { required: false, ..set("NCCL_NVLS_ENABLE", &["1"]) },
    // The plugin aborts a job that lacks this one.
    set("NCCL_NVLSTREE_MAX_CHUNKSIZE", &["131072"]),
    unset("NCCL_DYNAMIC_CHUNK_SIZE"),
    TUNER_CONFIG,
    GUEST_CONFIG,
];

const SIMPLE: &[Variable] = &[
    set("NCCL_PROTO", &["Simple"]),
    set("NCCL_ALGO", &["Ring,Tree"]),
    set("NCCL_NVLS_ENABLE", &["0"]),
    unset("NCCL_NVLSTREE_MAX_CHUNKSIZE"),
    unset("NCCL_DYNAMIC_CHUNK_SIZE"),
    set(TUNER_CONFIG.name, &["/usr/local/nvidia/lib64/a3plus_tuner_config_simple.textproto"]),
    set(GUEST_CONFIG.name, &["/usr/local/nvidia/lib64/a3plus_guest_config_simple.textproto"]),
];
