#!/bin/sh
# Packs Python, sparkugc and its dependencies for `spark-submit --archives`. PySpark is left to the cluster.
# The environment stays in build/pack, so a second run only installs sparkugc again and packs.
set -eu

if [ $# -ne 1 ]; then
    echo "Usage: $0 OUT.tar.gz" >&2
    exit 2
fi
if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Packing needs micromamba, mamba or conda on the PATH." >&2
    exit 1
fi
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/build/pack
# Packages in the caller's own folders would pass for installed, and be missing from the archive.
unset PYTHONPATH
export PYTHONNOUSERSITE=1

# create NAME PACKAGE...: keeps an environment that was made from the same list.
create() {
    prefix=$work/$1
    shift
    if [ -d "$prefix" ] && [ "$(cat "$prefix.packages" 2>/dev/null)" = "$*" ]; then
        return
    fi
    rm -rf "$prefix" "$prefix.packages"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    echo "$*" >"$prefix.packages"
}

mkdir -p "$work" "$(dirname "$1")"
create tools python=3.11 conda-pack
packages=$("$work/tools/bin/python" - "$root/pyproject.toml" <<'PYTHON'
import re, sys, tomllib

conda_names = {"matplotlib": "matplotlib-base", "torch": "pytorch-cpu", "tzdata": "python-tzdata"}
with open(sys.argv[1], "rb") as file:
    for requirement in tomllib.load(file)["project"]["dependencies"]:
        name, versions = re.fullmatch(r"([\w.-]+)(.*)", requirement.replace(" ", "")).groups()
        if name != "pyspark":
            print(conda_names.get(name, name) + versions)
PYTHON
)
# shellcheck disable=SC2086 # one word for each package
create environment python=3.11 pip $packages

# Built from a copy: setuptools would add deleted modules that an earlier build left in build/lib.
rm -rf "$work/source"
mkdir "$work/source"
cp -R "$root/pyproject.toml" "$root/README.md" "$root/sparkugc" "$work/source"
"$work/environment/bin/python" -m pip install --quiet --no-deps --force-reinstall "$work/source"

# Headers and static libraries are only for compiling C.
"$work/tools/bin/conda-pack" --quiet --force --prefix "$work/environment" --output "$1" \
    --compress-level 1 --n-threads -1 --exclude 'include/*' --exclude '*.a'
# conda-pack makes the file private, and a scheduler often submits as another user.
chmod +r "$1"
