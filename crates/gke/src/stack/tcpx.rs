//! GPUDirect-TCPX.

use super::{
    CONTROL_NIC, Facts, LIBRARIES, OLDEST_GKE, PROC_SYS, Release, SYS, Sidecar, Variable, Volume,
    set,
};

const DAEMON: &str = "/tcpgpudmarxd/build/app/tcpgpudmarxd";

pub(super) static FACTS: Facts = Facts {
    name: "tcpx",
    machine_type: "a3-highgpu-8g",
    accelerator: "nvidia-h100-80gb",
    gpu_nics: 4,
    supported_gke: OLDEST_GKE,
    gke_floors: &["1.34.5-gke.1153000", "1.35.2-gke.1485000"],
    installer: "gpudirect-tcpx/nccl-tcpx-installer-autopilot.yaml",
    plugin_image: "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpx/nccl-plugin-gpudirecttcpx-dev",
    pinned_plugin: "v3.1.9",
    releases: &[
        Release {
            plugin: "v3.1.9",
            sidecar: "v2.0.12",
            profiles: &[&[set("NCCL_ALGO", &["Ring", "Ring,Tree"])]],
            retired_flags: &[],
        },
        Release {
            plugin: "v3.1.12",
            sidecar: "v2.0.15",
            profiles: &[&[set("NCCL_ALGO", &["Ring,Tree", "Ring"])]],
            retired_flags: &[],
        },
    ],
    sidecar: Sidecar {
        name: "tcpx-daemon",
        image: "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpx/tcpgpudmarxd-dev",
        command: &[
            DAEMON,
            "--gpu_nic_preset",
            "a3vm",
            "--gpu_shmem_type",
            "fd",
            "--uds_path",
            "/run/tcpx",
            "--setup_param",
            // The backslashes and quotes are part of the value.
            r#"\"--verbose 128 2 0 \""#,
        ],
        args: &[],
        essentials: &[
            DAEMON,
            "--gpu_nic_preset a3vm",
            "--gpu_shmem_type fd",
            "--uds_path /run/tcpx",
            "--setup_param --verbose 128 2 0",
        ],
        capabilities: &["NET_ADMIN"],
        requests: &[("cpu", "1"), ("memory", "2Gi"), ("ephemeral-storage", "10Gi")],
        extra_devices: &[],
        startup_seconds: 0,
    },
    volumes: &[
        LIBRARIES,
        SYS,
        PROC_SYS,
        Volume {
            name: "tcpx-socket",
            host_path: None,
            in_sidecar: Some("/run/tcpx"),
            in_workload: Some("/tmp"),
            purpose: "share the sockets between the sidecar and the NCCL plugin",
        },
    ],
    variables: VARIABLES,
    variable_prefix: "NCCL_GPUDIRECTTCPX_",
    profile_scripts: &[],
    rank_cpus: "0-7,104-111,52-59,156-163",
    nccl_network: "GPUDirectTCPX",
    all_gather: &[
        (1, 1.41, 1.35),
        (2, 2.53, 2.71),
        (4, 5.08, 4.88),
        (8, 9.68, 9.62),
        (16, 15.19, 14.73),
        (32, 26.59, 25.96),
        (64, 39.49, 41.65),
        (128, 59.13, 54.41),
        (256, 69.85, 70.17),
        (512, 70.87, 71.28),
    ],
};

const VARIABLES: &[Variable] = &[
    set("NCCL_SOCKET_IFNAME", &[CONTROL_NIC]),
    set("NCCL_PROTO", &["Simple"]),
    set("NCCL_CROSS_NIC", &["0"]),
    set("NCCL_NET_GDR_LEVEL", &["PIX"]),
    set("NCCL_P2P_PXN_LEVEL", &["0"]),
    set("NCCL_GPUDIRECTTCPX_SOCKET_IFNAME", &["eth1,eth2,eth3,eth4"]),
    set("NCCL_GPUDIRECTTCPX_CTRL_DEV", &[CONTROL_NIC]),
    set("NCCL_DYNAMIC_CHUNK_SIZE", &["524288"]),
    set("NCCL_P2P_NET_CHUNKSIZE", &["524288"]),
    set("NCCL_P2P_PCI_CHUNKSIZE", &["524288"]),
    set("NCCL_P2P_NVL_CHUNKSIZE", &["1048576"]),
    set("NCCL_BUFFSIZE", &["4194304"]),
    set("NCCL_NSOCKS_PERTHREAD", &["4"]),
    set("NCCL_SOCKET_NTHREADS", &["1"]),
    set(
        "NCCL_GPUDIRECTTCPX_TX_BINDINGS",
        &["eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177"],
    ),
    set(
        "NCCL_GPUDIRECTTCPX_RX_BINDINGS",
        &["eth1:22-35,126-139;eth2:22-35,126-139;eth3:74-87,178-191;eth4:74-87,178-191"],
    ),
    set("NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS", &["500000"]),
];
