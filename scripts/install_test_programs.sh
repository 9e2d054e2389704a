#!/bin/sh
# Installs the programs that some tests drive, where that is possible: as root, with apt-get.
# A test whose program is missing skips and says why, so this never fails the run.
set -u

missing=
for pair in chromium:chromium prometheus:prometheus promtool:prometheus; do
  command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
# One test compiles the kernels for Arm, and runs them in an emulator.
if [ "$(uname -m)" = x86_64 ]; then
  command -v aarch64-linux-gnu-gcc >/dev/null ||
    missing="$missing gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
  command -v qemu-aarch64 >/dev/null || missing="$missing qemu-user"
  # Slow tests compile llama.cpp for Windows, and run Foredraft there.
  if [ "${1-}" = --slow ]; then
    command -v wine >/dev/null || missing="$missing wine wine64"
    command -v cmake >/dev/null || missing="$missing cmake"
    command -v x86_64-w64-mingw32-g++-posix >/dev/null ||
      missing="$missing g++-mingw-w64-x86-64-posix"
  fi
fi
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
  echo "Some tests will skip. To run them, install:$missing" >&2
  exit 0
fi

# Debian starts a package's service unless this script exits with 101.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ]; then
  trap 'rm -f "$policy"' EXIT
  trap 'exit 1' HUP INT TERM
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
fi

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
# shellcheck disable=SC2086
if ! apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends $missing >/dev/null; then
  echo "Some tests will skip, since these could not be installed:$missing" >&2
fi
case $missing in
  *prometheus*) systemctl disable prometheus >/dev/null 2>&1 ;;
esac
exit 0
