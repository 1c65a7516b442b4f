#!/usr/bin/env bash
# Run every release that the audit calls supported, and hold its gradients to autograd's. About 20 s each.
#
#     scripts/check-releases.sh .venv/bin/python                # all of them
#     scripts/check-releases.sh .venv/bin/python trl-1.21.0     # a new one, before it is added to the list
set -euo pipefail

python=${1:?usage: check-releases.sh PATH_TO_PYTHON [NAME-VERSION ...]}
shift
root=$(cd "$(dirname "$0")/.." && pwd)
list='from rl4llm.trainers.versions import SUPPORTED
print(*(f"{name}-{version}" for name in SUPPORTED for version in SUPPORTED[name]))'
# shellcheck disable=SC2046
[ $# -gt 0 ] || set -- $("$python" -c "$list")
RL4LLM_ENVS=$(mktemp -d)
export RL4LLM_ENVS RL4LLM_ANY_VERSION=1
trap 'rm -rf "$RL4LLM_ENVS"' EXIT

status=0
for release in "$@"; do
    if "$root/scripts/build-trl-envs.sh" "$python" "$release" >/dev/null &&
        PYTHONPATH="$RL4LLM_ENVS/$release:$root/src:$root" "$python" -m tests.trainers.release_probe "$release"; then
        echo "ok $release"
    else
        echo "FAILED $release"
        status=1
    fi
    rm -rf "${RL4LLM_ENVS:?}/$release"
done
exit $status
