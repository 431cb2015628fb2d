#!/bin/bash
# Stands in for gcloud and kubectl. It records each call, keeps the names of what exists,
# and fails any call that holds the text in FAIL.
call="${0##*/} $*"
echo "$call" >>"$STATE/calls"
[[ -n $FAIL && $call == *"$FAIL"* ]] && exit 1

name=${call%% --*}
name=${name##* }
case $call in
  *' list '*) cat "$STATE/names" ;;
  *' create '* | *' create-auto '*)
    grep -Fqx "$name" "$STATE/names" && exit 1
    echo "$name" >>"$STATE/names"
    ;;
  *' delete '*) grep -Fqx "$name" "$STATE/names" && sed -i "/^$name\$/d" "$STATE/names" ;;
  *' get ns '*) grep -Fx "$3" "$STATE/names" || true ;;
  *enableMultiNetworking*) echo "${MULTI_NETWORKING-True}" ;;
  *validMasterVersions*) echo '1.33.6-gke.100;1.33.5-gke.200' ;;
  *defaultClusterVersion*) echo "${DEFAULT_VERSION-1.33.5-gke.200}" ;;
esac
