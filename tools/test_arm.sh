#!/usr/bin/env bash
# Cross-builds qpool for aarch64, and runs pytest with these arguments in Debian's arm64 Python,
# under qemu-user. Needs Debian or a derivative whose archive has arm64. With CLANG=1, clang compiles.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/arm_root.sh
cross_build

python=(arm_python cortex-a72 "$built" -P)
"${python[@]}" -c 'import qpool; assert "fixed_neon" in qpool.implementations(), "no NEON loops"'
"${python[@]}" -m pytest -q -p no:cacheprovider "$@"
