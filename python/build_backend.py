"""Builds the wheel with maturin, after generating `muster.v1`. As a script, it only generates."""

import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


def generate_stubs() -> None:
    protos = HERE.parent / "proto"
    files = sorted(path.relative_to(protos) for path in protos.glob("muster/v1/*.proto"))
    outputs = [f"--{kind}_out={HERE}" for kind in ("python", "pyi", "grpc_python")]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *files], cwd=protos, check=True)
    (HERE / "muster/v1/__init__.py").touch()


def __getattr__(hook: str) -> Any:
    import maturin

    if hook in ("build_wheel", "build_editable"):
        generate_stubs()
    return getattr(maturin, hook)


if __name__ == "__main__":
    generate_stubs()
