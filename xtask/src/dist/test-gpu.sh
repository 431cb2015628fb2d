#!/usr/bin/env bash
# Checks Headspan on this host's GPU. `cargo xtask dist` puts it beside the programs that it runs,
# and lists the tests in `tests.tsv`.
set -uo pipefail

# The tests were compiled to find their files under this link.
link=@LINK@
# A test's status when it does not apply to this card.
readonly does_not_apply=77

here=$(cd "$(dirname "$0")" && pwd -P)
mode=tests only='' logs=$here/logs limit='' total=570

usage() {
    cat <<END
Usage: ./test-gpu [OPTIONS]

Runs \`headspan doctor\`, and then each GPU test in a process of its own.

  --stage NAME     Only this stage: $(cut -f1 "$here/tests.tsv" | uniq | xargs)
  --sanitize       Run under compute-sanitizer: memcheck, and on the kernels racecheck and synccheck
  --compare        Time attention and models beside PyTorch. Its stages are attention and model.
  --logs FOLDER    Where each test's log goes [default: logs, beside this script]
  --limit SECONDS  For each test [default: 90, or 280 with --compare]
  --total SECONDS  For the whole run; what it leaves is listed as not run [default: 570]
END
}

fail() {
    echo "error: $1" >&2
    exit "${2:-1}"
}

while (($#)); do
    case $1 in
    --sanitize | --compare) mode=${1#--} ;;
    --stage | --logs | --limit | --total)
        (($# > 1)) || fail "$1 needs a value" 2
        case $1 in
        --stage) only=$2 ;;
        --logs) logs=$2 ;;
        --limit) limit=$2 ;;
        --total) total=$2 ;;
        esac
        shift
        ;;
    -h | --help) usage && exit ;;
    *) fail "$1 is no option; try --help" 2 ;;
    esac
    shift
done
if [[ $mode == compare ]]; then
    limit=${limit:-280} stages=$'attention\nmodel'
else
    limit=${limit:-90} stages=$(cut -f1 "$here/tests.tsv" | uniq)
fi
for seconds in "$limit" "$total"; do
    [[ $seconds =~ ^[1-9][0-9]{0,5}$ ]] || fail "'$seconds' is not from 1 to 999999 seconds" 2
done
if [[ -n $only ]] && ! grep -qxF -- "$only" <<<"$stages"; then
    fail "there is no stage '$only', only $(xargs <<<"$stages")" 2
fi
logs=$(mkdir -p -- "$logs" && cd -- "$logs" && pwd) || fail "cannot make the folder for the logs"

# Adds the folder of each library that the loader does not find, from pip or the CUDA toolkit.
find_libraries() {
    local report folders=() site library folder
    report=$(CUDA_VISIBLE_DEVICES='' timeout "$limit" "$here/headspan" doctor --json 2>/dev/null)
    while IFS= read -r site; do
        folders+=("$site"/nvidia/*/lib)
    done < <(python3 -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null)
    folders+=("${CUDA_HOME:-/usr/local/cuda}/lib64")
    for library in nvrtc cublas nccl; do
        [[ $report == *"\"$library\":{\"missing\""* ]] || continue
        for folder in "${folders[@]}"; do
            [[ -n $(find -L "$folder" -maxdepth 1 -name "lib$library.so*" 2>/dev/null) ]] || continue
            echo "lib$library is in $folder"
            export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
            break
        done
    done
}

rows=() passed=0 failed=0 skipped=0 running=''

# note RESULT SECONDS STAGE NAME [LOG]
note() {
    case $1 in
    ok) ((++passed)) ;;
    skipped) ((++skipped)) ;;
    *) ((++failed)) ;;
    esac
    rows+=("$(printf '%-9s %4s s  %-9s  %s%s' "$1" "$2" "$3" "$4" "${5:+  ($5)}")")
    echo "${rows[-1]}" >&2
}

# try STAGE NAME FOLDER PROOF COMMAND...: passes if the command succeeds and prints PROOF.
try() {
    local stage=$1 name=$2 folder=$3 proof=$4 start=$SECONDS left=$((total - SECONDS)) status result
    local log=$stage-${name//[^A-Za-z0-9_.]/-}.log
    shift 4
    ((left > 0)) || { note 'NOT RUN' 0 "$stage" "$name" && return; }
    (cd "$folder" && exec timeout --kill-after 5 $((left < limit ? left : limit)) "$@") \
        </dev/null &>"$logs/$log" &
    running=$!
    # The shell's own word on a test that a signal ended goes into its log.
    wait "$running" 2>>"$logs/$log"
    status=$? running=''
    case $status in
    0) grep -qF -- "$proof" "$logs/$log" && result=ok || result=FAILED ;;
    "$does_not_apply") result=skipped ;;
    124 | 137) result='TIMED OUT' ;;
    *) result=FAILED ;;
    esac
    note "$result" $((SECONDS - start)) "$stage" "$name" "$log"
}

is_chosen() {
    [[ -z $only || $only == "$1" ]]
}

# run_tests [TOOL]: the tests of the chosen stages, or those that suit this tool of the sanitizer.
run_tests() {
    local tool=${1:-} stage folder program name runner
    while IFS=$'\t' read -r stage folder program name; do
        is_chosen "$stage" || continue
        runner=(env)
        case $stage in
        plain | flash | hopper | decode) runner+=("HEADSPAN_TEST_KERNEL=$stage") ;;
        esac
        if [[ -n $tool ]]; then
            # The others start further processes, or would take hours.
            [[ $stage != command && $stage != mpi && $name != large::* ]] || continue
            [[ $tool == memcheck || $name == *::cases::* ]] || continue
            # Some tests make an allocation fail on purpose.
            runner+=(compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1)
        fi
        if [[ $stage == mpi ]] && ! command -v mpirun >/dev/null; then
            note skipped 0 "$stage" "$name" "there is no mpirun"
            continue
        fi
        mkdir -p "$here/$folder"
        try "$stage" "${tool:+$tool }${name#needs_gpu::}" "$here/$folder" ' 1 passed;' \
            "${runner[@]}" "$here/target/$program" --ignored --nocapture --exact "$name"
    done <"$here/tests.tsv"
}

compare() {
    local stage=$1 name=$2
    shift 2
    is_chosen "$stage" || return 0
    try "$stage" "$name" "$here" '| --- |' \
        python3 "benches/compare_gpu_$stage.py" --headspan ./headspan "$@"
    grep -s '^|' "$logs/$stage-$name.log"
}

find_libraries
timeout "$limit" "$here/headspan" doctor --device cuda 2>&1 | tee "$logs/doctor.log" ||
    fail "no test was run, since \`headspan doctor --device cuda\` failed"

trap '[[ -z $running ]] || kill "$running"; rm -f "$link"' EXIT
trap 'exit 130' INT TERM HUP
ln -sfT "$here" "$link" || fail "cannot make the link $link"
mkdir -p "$here/target/tmp" || fail "cannot write in $here"
tar -xzf "$here/programs.tar.gz" -C "$here/target" || fail "cannot unpack the tests"

case $mode in
tests) run_tests ;;
sanitize)
    PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
    command -v compute-sanitizer >/dev/null || fail "--sanitize needs the toolkit's compute-sanitizer"
    # Races come first, since no emulator can show them.
    for tool in racecheck synccheck memcheck; do run_tests "$tool"; done
    ;;
compare)
    compare attention kernels
    compare model qwen3-0.6b --model qwen3-0.6b
    compare model qwen3-8b --model qwen3-8b
    ;;
esac

printf '%s\n' '' "${rows[@]}" '' "The logs are in $logs" \
    "$passed passed, $failed failed, $skipped skipped" | tee "$logs/summary.txt"
((failed == 0 && passed > 0))
