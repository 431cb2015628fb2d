apiVersion: v1
kind: Pod
metadata:
  name: train
  annotations:
    networking.gke.io/default-interface: eth0
    networking.gke.io/interfaces: |
      [
        {"interfaceName":"eth0","network":"default"},
        {"interfaceName":"eth1","network":"vpc1"},
        {"interfaceName":"eth2","network":"vpc2"},
        {"interfaceName":"eth3","network":"vpc3"},
        {"interfaceName":"eth4","network":"vpc4"}
      ]
    devices.gke.io/container.tcpx-daemon: |+
      - path: /dev/nvidia0
      - path: /dev/nvidia1
      - path: /dev/nvidia2
      - path: /dev/nvidia3
      - path: /dev/nvidia4
      - path: /dev/nvidia5
      - path: /dev/nvidia6
      - path: /dev/nvidia7
      - path: /dev/nvidiactl
      - path: /dev/nvidia-uvm
spec:
  nodeSelector:
    cloud.google.com/gke-accelerator: nvidia-h100-80gb
    cloud.google.com/gke-gpu-driver-version: latest
  volumes:
    - {name: nvidia, hostPath: {path: /home/kubernetes/bin/nvidia/lib64}}
    - {name: sys, hostPath: {path: /sys}}
    - {name: proc, hostPath: {path: /proc/sys}}
    - {name: shm, emptyDir: {medium: Memory}}
    - {name: socket, emptyDir: {}}
  containers:
    - name: tcpx-daemon
      image: us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpx/tcpgpudmarxd-dev:v2.0.12
      command:
        - /tcpgpudmarxd/build/app/tcpgpudmarxd
        - --gpu_nic_preset
        - a3vm
        - --gpu_shmem_type
        - fd
        - --uds_path
        - /run/tcpx
        - --setup_param
        - \"--verbose 128 2 0 \"
      securityContext:
        capabilities:
          add: [NET_ADMIN]
      volumeMounts:
        - {name: socket, mountPath: /run/tcpx}
        - {name: nvidia, mountPath: /usr/local/nvidia/lib64}
        - {name: sys, mountPath: /hostsysfs}
        - {name: proc, mountPath: /hostprocsysfs}
    - name: trainer
      image: trainer
      command: [python, train.py]
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        - {name: socket, mountPath: /tmp}
      env:
        - {name: LD_LIBRARY_PATH, value: "/usr/local/nvidia/lib64"}
        - {name: NCCL_SOCKET_IFNAME, value: "eth0"}
        - {name: NCCL_ALGO, value: "Ring"}
        - {name: NCCL_PROTO, value: "Simple"}
        - {name: NCCL_CROSS_NIC, value: "0"}
        - {name: NCCL_NET_GDR_LEVEL, value: "PIX"}
        - {name: NCCL_P2P_PXN_LEVEL, value: "0"}
        - {name: NCCL_GPUDIRECTTCPX_SOCKET_IFNAME, value: "eth1,eth2,eth3,eth4"}
        - {name: NCCL_GPUDIRECTTCPX_CTRL_DEV, value: "eth0"}
        - {name: NCCL_DYNAMIC_CHUNK_SIZE, value: "524288"}
        - {name: NCCL_P2P_NET_CHUNKSIZE, value: "524288"}
        - {name: NCCL_P2P_PCI_CHUNKSIZE, value: "524288"}
        - {name: NCCL_P2P_NVL_CHUNKSIZE, value: "1048576"}
        - {name: NCCL_BUFFSIZE, value: "4194304"}
        - {name: NCCL_NSOCKS_PERTHREAD, value: "4"}
        - {name: NCCL_SOCKET_NTHREADS, value: "1"}
        - {name: NCCL_GPUDIRECTTCPX_TX_BINDINGS, value: "eth1:8-21,112-125;eth2:8-21,112-125;eth3:60-73,164-177;eth4:60-73,164-177"}
        - {name: NCCL_GPUDIRECTTCPX_RX_BINDINGS, value: "eth1:22-35,126-139;eth2:22-35,126-139;eth3:74-87,178-191;eth4:74-87,178-191"}
        - {name: NCCL_GPUDIRECTTCPX_PROGRAM_FLOW_STEERING_WAIT_MICROS, value: "500000"}
      resources:
        limits:
          nvidia.com/gpu: 8
