# shellcheck shell=bash
# install_for COMMAND PACKAGE: installs the host's package, unless the command is there.
install_for() {
    command -v "$1" >/dev/null && return
    local as_root
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root apt-get install -y -qq --no-install-recommends "$2" >/dev/null
}
