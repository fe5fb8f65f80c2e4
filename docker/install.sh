#!/bin/sh
# What both images do as root. Usage: install.sh SOURCE [OPTIONS OF uv pip install]
set -eu

source=$1
shift

python -m pip install --no-cache-dir --constraint "$source/constraints.txt" uv
python -m uv pip install --no-cache --compile-bytecode --constraints "$source/constraints.txt" \
    "$@" "$source[ray]"

useradd --create-home --non-unique --uid 1000 fedmia
# Without this file Ray asks the cloud metadata services who hosts it.
echo 'provider: {type: local}' >/home/fedmia/ray_bootstrap_config.yaml
install -d -o fedmia -g fedmia /data /results
install -d -o fedmia -g fedmia -m 700 /home/fedmia/.ray
