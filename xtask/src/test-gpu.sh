#!/bin/sh
# Runs Headspan's GPU tests. Arguments go to each test program, as in `./test-gpu --skip needs_mpi`.
# RUNNER goes before each, as in `RUNNER='compute-sanitizer --error-exitcode 1' ./test-gpu`.
set -eu

if ! nvidia-smi -L 2>/dev/null | grep -q 'GPU 0'; then
    echo "error: the tests need an NVIDIA GPU and its driver, and none was found" >&2
    exit 1
fi

# The tests were compiled to find their files under this link.
here=$(cd "$(dirname "$0")" && pwd -P)
ln -sfT "$here" @LINK@
trap 'rm -f @LINK@' EXIT
failed=0

link_command() {
    mkdir -p "$here/${1%/*}"
    ln -sf "$here/headspan" "$here/$1"
}

run_tests() {
    folder=$here/$1 program=$here/$2
    shift 2
    mkdir -p "$folder" "$here/target/tmp"
    # shellcheck disable=SC2086 # RUNNER is a command with its arguments.
    (cd "$folder" && ${RUNNER:-} "$program" --ignored needs_gpu "$@") || failed=1
}

# @STEPS@
[ "$failed" = 0 ]
