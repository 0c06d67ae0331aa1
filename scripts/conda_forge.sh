#!/usr/bin/env bash
# conda_forge.sh FOLDER PACKAGE...: installs conda-forge's packages into a new folder. Needs no root.
set -euo pipefail
folder=$1
shift

for installer in micromamba mamba conda; do
  if command -v "$installer" >/dev/null; then
    # Under `make -j`, another job may be writing to the installer's cache.
    exec 9<"$0"
    flock 9
    exec "$installer" create --quiet --yes --prefix "$folder" \
      --override-channels --channel conda-forge "$@"
  fi
done
echo "$* must come from conda-forge: put micromamba, mamba or conda on the PATH" >&2
exit 1
