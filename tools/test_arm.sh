#!/usr/bin/env bash
# Cross-builds qpool for aarch64, and runs pytest with these arguments in Debian's arm64 Python,
# under qemu-user. Needs Debian or a derivative whose archive has arm64. With CLANG=1, clang compiles.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/arm_root.sh
cross_build

# A test that starts Python again gets this as sys.executable, since the host cannot run the guest's.
cpu=cortex-a72
printf '#!/bin/sh\nexec qemu-aarch64 -cpu %s -L "%s" "%s/usr/bin/python3" -P "$@"\n' \
    $cpu "$root" "$root" >"$work/python"
chmod +x "$work/python"
python=(arm_python $cpu "$built" -P)
export QEMU_ARGV0=$work/python
"${python[@]}" -c 'import qpool; assert "fixed_neon" in qpool.implementations(), "no NEON loops"'
"${python[@]}" -m pytest -q -p no:cacheprovider "$@"
