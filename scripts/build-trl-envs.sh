#!/usr/bin/env bash
# Build .envs/NAME-VERSION for the releases that the tests need and that cannot be installed beside the others:
# older TRLs with known faults, and TorchRL, whose tensordict is not verl's. Safe to run again.
#
#     scripts/build-trl-envs.sh .venv/bin/python                    # all of them
#     scripts/build-trl-envs.sh .venv/bin/python 1.9.0 verl-0.9.0   # any releases; a bare version is TRL's
#     PYTHONPATH=.envs/trl-1.9.0 rl4llm audit trl --set steps_per_generation=4
#
# Each folder is an overlay for PYTHONPATH: it holds only what differs from the given Python's environment,
# so torch is not installed again. RL4LLM_ENVS names another place than .envs.
set -euo pipefail

python=${1:?usage: build-trl-envs.sh PATH_TO_PYTHON [RELEASE ...]}
shift
[ $# -gt 0 ] || set -- 0.15.2 0.16.0 1.9.0 1.9.1 1.16.0 torchrl-0.15.0
envs=${RL4LLM_ENVS:-"$(cd "$(dirname "$0")/.." && pwd)/.envs"}
mkdir -p "$envs"

# TRL 0.x was written for transformers 4, which in turn needs the older hub client and datasets.
transformers4=(
    huggingface_hub==0.36.2 datasets==5.0.1 fsspec==2026.6.0
    httpx==0.29.0 httpcore==1.0.9 requests==2.34.2 urllib3==2.8.1 charset-normalizer==3.5.3 certifi==2026.10.19.post1
    aiohttp==3.14.5 aiohappyeyeballs==2.7.1 aiosignal==1.4.0 frozenlist==1.8.0 multidict==7.3.0 propcache==0.5.4
    yarl==1.25.1
)

for release in "$@"; do
    [[ $release == *-* ]] || release=trl-$release
    target="$envs/$release"
    [ -d "$target" ] && continue
    packages=("${release%-*}==${release##*-}")
    case $release in
        trl-0.1?.*) packages+=(transformers==4.51.3 tokenizers==0.21.4 "${transformers4[@]}") ;;
        trl-0.2?.*) packages+=(transformers==4.57.1 tokenizers==0.22.1 "${transformers4[@]}") ;;
        torchrl-*) packages+=(tensordict==0.15.7 pyvers==0.2.3 hoptorch==0.1.4 cloudpickle orjson importlib_metadata zipp) ;;
    esac
    # Built aside and renamed, so that an interrupted install is never taken for a finished one.
    partial=$(mktemp -d "$envs/partial.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    "$python" -m pip install --quiet --no-deps --no-compile --target "$partial" "${packages[@]}"
    mv "$partial" "$target"
    echo "built $target"
done
