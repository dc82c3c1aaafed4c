#!/bin/sh
# Creates .venv with the Python version in .python-version, whatever `python3` is.
# It tries $PYTHON, then an installed interpreter, then uv, which can download one.
set -u
root=$(pwd)
version=$(tr -d '[:space:]' <.python-version)
has_version="import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')"

if [ -n "${PYTHON:-}" ]; then
    exec $PYTHON -m venv --clear .venv
fi

for python in "python$version" python3 python "py -$version"; do
    if $python -c "$has_version" 2>/dev/null && $python -m venv --clear .venv; then
        exit 0
    fi
done

uv=$(command -v uv)
if [ -z "$uv" ]; then
    temporary_directory=$(mktemp -d)
    trap 'rm -rf "$temporary_directory"' EXIT
    # Outside the checkout, a version manager does not read .python-version.
    (cd "$temporary_directory" && python3 -m venv . && bin/pip install --quiet uv) >/dev/null 2>&1
    uv="$temporary_directory/bin/uv"
fi
if "$uv" venv --quiet --clear --seed --python "$version" "$root/.venv" 2>/dev/null; then
    exit 0
fi

rm -f .venv/pyvenv.cfg
echo "Install Python $version, for example with \`uv python install $version\`, and run make again." >&2
exit 1
