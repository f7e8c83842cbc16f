"""A stand-in for NVIDIA's library, with eight GPUs whose readings a test sets."""

from pathlib import Path

from harness import compile_library


class Driver:
    def __init__(self, cluster):
        self.directory = cluster.directory / "nvml"
        self.directory.mkdir()
        compile_library(self.directory / "libnvidia-ml.so.1", Path(__file__).with_name("nvml.c").read_text())
        self.env = {"LD_LIBRARY_PATH": str(self.directory), "NVML_STATE": str(self.directory)}

    def set(self, name, number):
        (self.directory / "draft").write_text(str(number))
        (self.directory / "draft").rename(self.directory / name)
