#!/usr/bin/env bash
# need.sh PROGRAM PACKAGE: installs a Debian package if the program is missing, or says how to.
set -euo pipefail
program=$1 package=$2

if PATH=$PATH:/usr/sbin:/sbin command -v "$program" >/dev/null; then
  exit 0
fi
if [[ $(id -u) != 0 ]] || ! command -v apt-get >/dev/null; then
  echo "The tests need $program. On Debian or Ubuntu: sudo apt-get install $package" >&2
  exit 1
fi
# Under `make -j`, another job may be installing too.
exec 9<"$0"
flock 9
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$package" >/dev/null
