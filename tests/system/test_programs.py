"""How the programs are linked, and how they find each other."""

import importlib.util
import shutil
from pathlib import Path

from harness import BIN, eventually, one_line


def test_muster_bench_is_another_program_with_the_same_help_and_config_file(home):
    examples = home.muster("bench", "--help").partition("Examples:\n")[2].splitlines()
    assert len(examples) == 3
    for _, *words in map(str.split, examples):
        assert f"Usage: muster bench {words[1]} [OPTIONS]" in home.muster(*words, "--help")
    (home.directory / "shared.toml").write_text('gcs = "127.0.0.1:1"\npython = "/missing/python"\n')
    one_line(home.try_muster("--config", "shared.toml", "bench", "ray"), "/missing/python")

    alone = shutil.copy(BIN / "muster", home.directory)
    one_line(home.execute(alone, "bench", "tasks"), "muster-bench is missing", "cargo build")


def test_the_jemalloc_that_ray_preloads_finds_its_settings(home):
    jemalloc = Path(importlib.util.find_spec("ray").origin).parent / "core/libjemalloc.so"
    threads = Path(f"/proc/{home.start_gcs(env={'LD_PRELOAD': str(jemalloc)}).process.pid}/task")
    eventually(lambda: "jemalloc_bg_thd\n" in [name.read_text() for name in threads.glob("*/comm")])
