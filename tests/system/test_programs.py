"""How the programs are linked and configured, and how they start each other and users' scripts."""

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


def test_a_script_without_a_first_line_is_run_by_sh(site):
    (script := site.directory / "script").write_text("echo $1\n")
    script.chmod(0o755)
    assert [site.muster("run", "--retries", count, "--", "./script", "ran") for count in (0, 1)] == ["ran\n"] * 2


def test_a_label_in_a_config_file_stays_as_typed(home):
    home.start_gcs()
    (home.directory / "a.toml").write_text("memory = 2e9\n[label]\npython = 3.10\n[resource]\nlicence = 1_000\n")
    home.add_node("a", "--config", "a.toml")
    node = home.node("a")
    assert (node["labels"], node["total"]["memory"], node["total"]["licence"]) == ({"python": "3.10"}, 2e9, 1000)


def test_a_benchmark_prints_what_it_measured_before_a_load_that_cannot_start(home):
    result = home.try_muster("bench", "tasks", "--python", "/missing/python")
    assert result.returncode == 1 and b"HyperQueue failed" in result.stderr
    assert b"beside xargs -P" in result.stdout
