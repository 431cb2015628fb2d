# The image for `headspan gke job`. From the repository's root:
#   docker build --platform linux/amd64 -f crates/gke/Dockerfile -t IMAGE .

# It has NVRTC and cuBLAS, and the glibc 2.35 that the TCPXO plugin needs. On a node, GKE supplies
# the driver, and Google's installer an NCCL that comes before the image's own.
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-runtime-ubuntu22.04

# Both stages start here, so the binary runs with the Open MPI that it was linked to.
FROM ${CUDA_IMAGE} AS base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates openmpi-bin openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/*

FROM rust:1.95.0-slim-bookworm AS rust

FROM base AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential libclang-dev libopenmpi-dev pkg-config
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
WORKDIR /source
COPY . .
RUN cargo build --release --locked --features mpi

FROM base
# A rank starts from sshd and so gets no ENV of this image: its libraries must be in the linker's cache.
RUN echo /usr/local/cuda/lib64 >/etc/ld.so.conf.d/headspan.conf && ldconfig

# The operator mounts a read-only key pair, new for each job, and knows nothing of ports or host keys.
# Without PAM, a rank keeps the open-file limit that the job gives to sshd.
RUN mkdir -p /run/sshd \
    && printf '%s\n' 'Port 2222' 'StrictModes no' 'UsePAM no' 'PasswordAuthentication no' \
        >/etc/ssh/sshd_config.d/mpi.conf \
    && printf '%s\n' 'Host *' 'Port 2222' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' \
        'ConnectionAttempts 10' 'LogLevel ERROR' >/etc/ssh/ssh_config.d/mpi.conf

COPY --from=build /source/target/release/headspan /usr/local/bin/headspan
ENTRYPOINT []
CMD ["headspan", "--help"]
