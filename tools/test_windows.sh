#!/usr/bin/env bash
# Builds and installs a wheel with pip in conda-forge's Windows Python under Wine, and runs pytest
# with these arguments. Needs Debian or a derivative on x86-64, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
. tools/install_for.sh
install_for wine wine
install_for /usr/lib/wine/wine64 wine64
work=$PWD/.cache/windows
version=3.11  # later ones ask WMI for the platform, which Wine 8 does not survive

# Wine's own C runtime lacks functions that NumPy calls, so Python's copy comes first.
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe="
export PYTHONSAFEPATH=1
unset PYTHONPATH

# Python cannot start on some of the handles that Wine makes of Linux's streams. Pipes work.
windows() { : | /usr/lib/wine/wine64 "$work/python/$1" "${@:2}" 2>&1 | cat; }

if [ ! -e "$work/python/python.exe" ]; then
    micromamba create -y -q -p "$work/python" --platform win-64 -c conda-forge "python=$version"
    rm -rf "$work/python/lib"  # Linux's place for pip, which Wine would confuse with Lib
    : | /usr/lib/wine/wine64 winecfg -v win10
fi

# What pyproject.toml asks for, without markers, since Linux's pip fetches it.
requirements=$(.venv/bin/python - <<'PYTHON'
import tomllib

with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
project = settings["project"]
extras = project["optional-dependencies"]
wanted = settings["build-system"]["requires"] + project["dependencies"]
for each in wanted + extras["models"] + extras["report"]:
    print(each.partition(";")[0])
print("pip", "pytest", "hypothesis", "colorama", "ai-edge-litert", sep="\n")
PYTHON
)
if [ "$requirements" != "$(cat "$work/requirements" 2>/dev/null)" ]; then
    install=(.venv/bin/python -m pip install -q --upgrade --no-compile --no-warn-conflicts)
    "${install[@]}" --target "$work/zig" "$(grep ziglang <<<"$requirements")"
    "${install[@]}" --target "$work/python/Lib/site-packages" --platform win_amd64 \
        --python-version $version --only-binary=:all: -r <(grep -v ziglang <<<"$requirements")
    echo "$requirements" >"$work/requirements"
fi
cp tools/wine/ziglang.py "$work/python/Lib/site-packages"
export QPOOL_LINUX_ZIG=$work/zig/ziglang/zig ZIG_GLOBAL_CACHE_DIR=$work/zig-cache

pip=(windows python.exe -m pip --isolated -q)
rm -rf "$work/dist" build/lib.win-*
"${pip[@]}" wheel --no-index --no-deps --no-build-isolation -w .cache/windows/dist .
"${pip[@]}" install --no-index --no-deps --force-reinstall --no-warn-script-location \
    .cache/windows/dist/*.whl
windows Scripts/qpool.exe demo
windows python.exe -m pytest -q -p no:cacheprovider "$@"
