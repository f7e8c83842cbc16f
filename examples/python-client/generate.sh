#!/bin/sh
# Generates Python for muster.v1 into the given folder, or beside this script. Needs `pip install grpcio-tools`.
set -eu
here=$(dirname "$0")
out=${1:-$here}
python3 -m grpc_tools.protoc -I "$here/../../proto" --python_out="$out" --grpc_python_out="$out" \
  muster/v1/cluster.proto muster/v1/runs.proto
