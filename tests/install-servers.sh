#!/bin/sh
# The tests of the export start Postgres and Redis on loopback. Uses the machine's, or else installs them.
set -eu

servers=$(cd "$(dirname "$0")/.." && pwd)/build/servers
PATH=$servers/bin:$PATH
for folder in /usr/lib/postgresql/*/bin; do PATH=$PATH:$folder; done

if command -v initdb >/dev/null && command -v redis-server >/dev/null; then
    exit 0
elif [ "$(id -u)" -eq 0 ] && command -v apt-get >/dev/null; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends postgresql redis-server
elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$servers" --override-channels --channel conda-forge postgresql redis-server
else
    echo "The tests need Postgres and Redis. Install both, or micromamba, with which this script fetches them." >&2
    exit 1
fi
