#!/usr/bin/env bash
# Install torch and the trainers that `rl4llm audit` drives, for use on a CPU. Safe to run again.
# A trainer with no release for this Python or machine is left out, and named.
#
#     scripts/install-trainers.sh .venv/bin/python
set -euo pipefail

python=${1:?usage: install-trainers.sh PATH_TO_PYTHON}
install() { "$python" -m pip install --quiet --no-warn-conflicts "$@"; }
holds() { "$python" -c "import platform, sys; sys.exit(not ($1))"; }

# First, so that nothing below picks a torch of its own.
install torch==2.13.0
install trl==1.20.0 transformers==5.27.1 accelerate==1.16.0 datasets==5.2.0 peft==0.22.0
# TRL 1.9, which the tests lay over this one, imports it.
install requests
# An independent set of losses, which the tests use as a second opinion.
install polgrad==0.2.1

# The rest ask for GPU-only packages that a step on a CPU never calls, so they come without their
# requirements. The line after each is what importing it does need.
install --no-deps liger-kernel==0.8.7 unsloth-zoo==2026.10.9

if holds 'sys.version_info < (3, 13)'; then
    install --no-deps verl==0.9.1
    install ray==2.61.0 tensordict==0.10.0 omegaconf==2.4.0 codetiming==1.4.0
else
    echo "Left out verl, which needs Python below 3.13. Its tests will be skipped."
fi

if holds 'sys.version_info < (3, 13) and (sys.platform, platform.machine()) == ("linux", "x86_64")'; then
    install --no-deps openrlhf==0.11.2
    install pylatexenc==2.11
else
    echo "Left out OpenRLHF, which needs x86-64 Linux and Python below 3.13. Its tests will be skipped."
fi
