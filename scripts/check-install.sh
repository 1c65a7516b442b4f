#!/usr/bin/env bash
# Install from a built wheel and from the git URL of this checkout, each in a fresh environment elsewhere, and run.
# Then add each extra, and run its main command.
#
#     scripts/check-install.sh .venv/bin/python
set -euo pipefail

python=${1:?usage: check-install.sh PATH_TO_PYTHON}
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --outdir "$scratch/dist" "$root" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
# The releases that the tests use. For torch that may spare a download of several gigabytes.
"$python" -m pip list --format freeze | grep -E '^(torch|transformers|trl|peft)==' | cut -d+ -f1 >"$scratch/pins.txt" || true

try_sweep() {
    printf 'estimators = "rloo"\ngroup_sizes = "2..3"\n' >grid.toml
    env/bin/python - "$root/benchmarks/loopback.py" <<'END'
import pathlib, runpy, subprocess, sys

with runpy.run_path(sys.argv[1])["loopback_cluster"](pathlib.Path.cwd(), workers=1) as cluster:
    subprocess.run(["env/bin/rl4llm", "sweep", "grid.toml", "--out", "swept", "--scheduler", cluster.address], check=True)
END
}
try_diagnose() {
    env/bin/python - <<'END'
import pyarrow.parquet
from tensorboard.summary import Writer

writer = Writer("events")
for step in range(1, 60):
    writer.add_scalar("train/reward", step / 60 + step % 3 / 20, step)
writer.close()
END
    env/bin/rl4llm diagnose events | grep -i rising
}
try_audit() { env/bin/rl4llm audit "$root/examples/losses/textbook.py:reinforce"; }
try_models() {
    printf 'prompt,answer\n3+4=,7\n' >sums.csv
    env/bin/rl4llm compare rloo --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts sums.csv --parameters 'layers\.29\.'
}
try_trl() { env/bin/rl4llm compare trl --vocab 2 --length 2 --targets 0 --group-size 2; }

# An extra finds what the earlier ones installed, so the two sources take them in different orders.
extras="sweep diagnose audit models trl"
for source in "file://$(echo "$scratch"/dist/*.whl)" "git+file://localhost$root"; do
    home=$(mktemp -d "$scratch/try.XXXXXX")
    "$python" -m venv "$home/env"
    (
        cd "$home"
        env/bin/pip install --quiet "$source"
        env/bin/rl4llm compare --out out >/dev/null
        env/bin/rl4llm lab >/dev/null
        for file in out/compare.{html,png,csv,json} reinforce_variance.png; do
            [ -s "$file" ] || { echo "$source did not write $file"; exit 1; }
        done
        # Without torch, audit must say how to get it.
        status=0
        env/bin/rl4llm audit trl 2>audit.log || status=$?
        [ $status = 2 ] && grep -q "pip install" audit.log || { cat audit.log; exit 1; }
        for extra in $extras; do
            env/bin/pip install --quiet --no-compile --constraint "$scratch/pins.txt" "rl4llm[$extra] @ $source"
            "try_$extra" >"$extra.log" 2>&1 || { echo "the extra $extra failed from $source"; cat "$extra.log"; exit 1; }
        done
    )
    echo "ok: $source, with $extras"
    rm -rf "$home"
    extras="audit trl models diagnose sweep"
done
