#!/bin/bash
# Builds the released commit as target/released/weir, for the tests of upgrading. A checkout without that commit
# builds nothing, and those tests skip.
set -euo pipefail
cd "$(dirname "$0")/.."
released=7b9ded6
target=$PWD/target

if [[ -x $target/released/weir ]] || ! git cat-file -e "$released^{commit}" 2> /dev/null; then
    exit 0
fi
source=$(mktemp -d)
trap 'rm -rf "$source"' EXIT
git archive "$released" | tar --extract --directory "$source"
# The dependencies are shared with the usual build. The other debug setting keeps Cargo from taking the released
# crates for today's, which have the same names and versions.
(cd "$source" && cargo build --locked --quiet --bin weir --target-dir "$target" --config profile.dev.debug=false)
mkdir -p "$target/released"
cp "$target/debug/weir" "$target/released/weir"
