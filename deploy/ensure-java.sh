#!/bin/sh
# Spark needs Java 17 or newer. Uses the machine's; installs one only where that needs no password.
set -eu

java="${JAVA_HOME:+$JAVA_HOME/bin/}java"
found=$("$java" -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p' | head -n 1)
[ "${found:-0}" -lt 17 ] || exit 0

if command -v apt-get >/dev/null; then
    install="apt-get update && (apt-get install -y openjdk-17-jre-headless || apt-get install -y openjdk-21-jre-headless)"
elif command -v dnf >/dev/null; then
    install="dnf install -y java-21-openjdk-headless"
elif command -v brew >/dev/null; then
    echo "Spark needs Java 17 or newer. Run: brew install --cask temurin@21" >&2
    exit 1
else
    echo "Spark needs Java 17 or newer. Install it, and set JAVA_HOME." >&2
    exit 1
fi

if [ -n "$found" ] || [ -n "${JAVA_HOME:-}" ]; then
    echo "Spark needs Java 17 or newer, and $java is not. Point JAVA_HOME at one, or run: sudo sh -c '$install'" >&2
    exit 1
elif [ "$(id -u)" -eq 0 ]; then
    sh -c "$install"
else
    echo "Spark needs Java 17 or newer. Run: sudo sh -c '$install'" >&2
    exit 1
fi
