#!/bin/sh
# Install the missing Debian or Ubuntu packages of the named groups: qt (napari's window), test.
set -eu
command -v apt-get >/dev/null || exit 0

qt="fonts-dejavu-core libdbus-1-3 libegl1 libfontconfig1 libgl1 libgl1-mesa-dri libxcb-cursor0 libxcb-icccm4
    libxcb-image0 libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 libxcb-xfixes0
    libxcb-xinerama0 libxkbcommon-x11-0"
test="libarchive-tools xauth xvfb"
# Ubuntu has Chromium only as a snap; the status page's test skips without it.
grep -qx ID=debian /etc/os-release && test="$test chromium"

missing=""
for group in "$@"; do
    case $group in qt) packages=$qt ;; test) packages=$test ;; esac
    for package in $packages; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q "ok installed" || missing="$missing $package"
    done
done
[ -n "$missing" ] || exit 0

echo "Installing system packages:$missing"
sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing
