//! Generates and checks GKE manifests for GPUDirect-TCPX and TCPXO.
