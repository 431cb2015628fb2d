#!/bin/sh
# Answers as headspan would on four cores, with times that follow known laws: a fifth of the work
# is serial, and a collective takes 10 µs and 2 GB/s. A `bench` whose arguments match the pattern
# in FAIL fails, and one that matches STALL never ends.
words="$*"
ranks=${RANKS:-1} threads=1 slowdown=1
for word; do
    case $word in
    --ranks=*) ranks=${word#*=} ;;
    --threads=*) threads=${word#*=} ;;
    --seq-len=*) length=${word#*=} ;;
    --parallel-strategy=headwise | --parallel-strategy=auto) slowdown=2 ;;
    esac
done
time="(0.2 + 0.8 / ($ranks * $threads))"
[ "$ranks" -le 4 ] || time=50
profile='"profile": {"compute_seconds": 6, "communication_seconds": 3, "waiting_seconds": 1}'

number() { LC_ALL=C awk "BEGIN { printf \"%.12g\", $1 }"; }

case $words in
bench*${FAIL:-never}*) echo "error: rank <1> is out of memory" >&2 && exit 1 ;;
bench*${STALL:-never}*) echo $$ >"stalled.$$" && mv "stalled.$$" stalled && exec sleep 120 ;;
doctor*)
    cores="{\"allowed\": [${CORES:-0, 1, 2, 3}]}"
    rank="{\"host\": \"$HOST\", \"node\": 0, \"isa\": \"avx2\", \"cores\": $cores}"
    echo "{\"mpi\": \"any\", \"ranks\": [$rank]}"
    ;;
describe) echo "$(uname -n) $(tc qdisc show dev eth0)" ;;
*--help) echo --profile ;;
"plan --measure"*) echo '{"fma_gflops": {"one_thread": 4}, "memory_gb_per_s": {"one_thread": 1}}' ;;
plan*)
    echo "{\"strategy\": \"rows\", \"algorithm\": \"online_softmax\", \"ranks\": $ranks," \
        "\"seconds\": $(number "1.1 * $time")}"
    ;;
"bench attention"*)
    echo "{\"seconds\": $(number "$time"), \"gflops\": $(number "1 / $time"), $profile}"
    ;;
"bench model"*)
    rate=$(number "$length / $time / $slowdown")
    echo "{\"prefill_tokens_per_s\": $rate, \"decode_tokens_per_s\": 10, \"strategy\": \"headwise\"," \
        "\"peak_memory_bytes\": 1000000000, $profile}"
    ;;
"bench collective"*)
    size=$5
    while [ "$size" -le "$7" ]; do
        echo "{\"size\": $size, \"time_us\": $(number "10 + $size / 2000"), \"busbw\": 1, \"wrong\": 0}"
        size=$((size * 4))
    done
    ;;
esac
