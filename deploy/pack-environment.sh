#!/bin/sh
# Packs Python, sparkugc and its dependencies for `spark-submit --archives`. PySpark is left to the cluster.
# The environment stays in build/pack, so a second run only installs sparkugc again and packs.
#
# On Linux torch's usual wheel brings gigabytes of CUDA libraries. To do without them, give the index of its CPU wheels
# in PIP_EXTRA_INDEX_URL. Or pass --without-torch, where the nodes have their own on PYTHONPATH.
set -eu

left_out=pyspark
if [ "${1:-}" = --without-torch ]; then
    left_out="$left_out torch"
    shift
fi
if [ $# -ne 1 ] || [ "${1#-}" != "$1" ]; then
    echo "Usage: $0 [--without-torch] OUT.tar.gz" >&2
    exit 2
fi
if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Packing needs micromamba, mamba or conda on the PATH." >&2
    exit 1
fi
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/build/pack
python=python=$(cat "$root/.python-version")
# Packages in the caller's own folders would pass for installed, and be missing from the archive.
unset PYTHONPATH
export PYTHONNOUSERSITE=1

# create NAME PURPOSE PACKAGE...: keeps an environment that was made for the same purpose, from the same list.
create() {
    prefix=$work/$1
    shift
    recipe=$(echo "$*" | cksum)
    shift
    if [ -d "$prefix" ] && [ "$(cat "$prefix.recipe" 2>/dev/null)" = "$recipe" ]; then
        return
    fi
    rm -rf "$prefix" "$prefix.recipe"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    echo "$recipe" >"$prefix.recipe"
}

install() {
    "$work/environment/bin/python" -m pip install --quiet --root-user-action ignore --only-binary :all: "$@"
}

mkdir -p "$work" "$(dirname "$1")"
create tools packing "$python" conda-pack
"$work/tools/bin/python" - "$root/pyproject.toml" "$left_out" >"$work/requirements.txt" <<'PYTHON'
import re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        if re.match(r"[\w.-]+", requirement)[0] not in sys.argv[2].split():
            print(requirement)
PYTHON

# conda-forge gives a Python that can be moved. It has no torch for this one, so the libraries are wheels.
# pip neither removes what is no longer required nor changes one build of torch for another.
create environment "$(cat "$work/requirements.txt" "$root/constraints.txt") ${PIP_EXTRA_INDEX_URL:-}" "$python" pip
install --constraint "$root/constraints.txt" --requirement "$work/requirements.txt"

# Built from a copy: setuptools would add deleted modules that an earlier build left in build/lib.
rm -rf "$work/source"
mkdir "$work/source"
cp -R "$root/pyproject.toml" "$root/README.md" "$root/sparkugc" "$work/source"
install --no-deps --force-reinstall "$work/source"
"$work/environment/bin/python" -m sparkugc compile --portable

# Headers and static libraries are only for compiling C.
"$work/tools/bin/conda-pack" --quiet --force --prefix "$work/environment" --output "$1" \
    --compress-level 1 --n-threads -1 --exclude 'include/*' --exclude '*.a'
# conda-pack makes the file private, and a scheduler often submits as another user.
chmod +r "$1"
