"""The files of deploy/: each before its own validator, and their command lines run for real."""

import json
import re
import shlex
import shutil
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import yaml
from accounts import needs_accounts
from harness import BIN, ROOT, eventually, http_get
from members import Group

DEPLOY = ROOT / "deploy"


def check(*argv, **options):
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def containers(path):
    documents = yaml.safe_load_all((DEPLOY / path).read_text())
    return [it["spec"]["template"]["spec"]["containers"][0] for it in documents if "template" in it["spec"]]


def kuberay_manifests():
    """With a pod for each template of a RayCluster, which only its operator would understand."""
    for path in sorted((DEPLOY / "kuberay").iterdir()):
        for document in yaml.safe_load_all(path.read_text()):
            if document["kind"] != "RayCluster":
                yield document
                continue
            for role, group in (
                ("head", document["spec"]["headGroupSpec"]),
                ("worker", *document["spec"]["workerGroupSpecs"]),
            ):
                yield {
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "metadata": {"name": f"{path.stem}-{role}"},
                    **group["template"],
                }


def form_a_cluster(home, gcs_argv, raylet_argv):
    """Runs the two command lines, with this machine's host name and accounts, and a command on the result."""
    home.env.update(MUSTER_TOKEN="from-a-secret", MUSTER_GCS="127.0.0.1:7379")
    pin = re.search("sha256:[0-9a-f]*", home.spawn(*gcs_argv).says("sha256:").output)[0]
    raylet_argv = [re.sub(r"^gcs,.*", "localhost:7379", argument) for argument in raylet_argv]
    raylet_argv = ["nobody" if argument == "muster" else argument for argument in raylet_argv]
    home.spawn(*raylet_argv, env={"MUSTER_PIN": pin}).says("joined the cluster")
    account = home.muster("run", "--clean-env", "--cwd", "/", "--", "id", "-un").strip()
    assert account == ("nobody" if "--run-as" in raylet_argv else "root")


@needs_accounts
def test_compose(home):
    services = yaml.safe_load(
        check("docker-compose", "-f", DEPLOY / "compose.yaml", "config", env={**home.env, "MUSTER_TOKEN": "t"})
    )["services"]
    form_a_cluster(home, services["gcs"]["command"], services["raylet"]["command"])
    home.muster(*services["gcs"]["healthcheck"]["test"][2:])
    assert json.loads(re.search(r"CMD (\[.*)", (DEPLOY / "Dockerfile").read_text())[1]) == services["gcs"]["command"]


@needs_accounts
def test_kubernetes(home):
    pods = home.directory / "pods.yaml"
    pods.write_text(yaml.safe_dump_all(kuberay_manifests()))
    manifests = [*(DEPLOY / "kubernetes").glob("*.yaml"), pods]
    assert check(Path(sys.executable).with_name("kubernetes-validate"), "--strict", *manifests).count("passed") == 13

    (gcs,), (raylet,) = containers("kubernetes/gcs.yaml"), containers("kubernetes/raylets.yaml")
    patch = yaml.safe_load((DEPLOY / "kubernetes/cgroups.patch").read_text())
    (patched,) = patch["spec"]["template"]["spec"]["containers"]
    assert ["raylet", *patched["args"]] == raylet["command"] and check("sh", "-nc", patched["command"][2]) == ""
    form_a_cluster(home, gcs["command"], raylet["command"])
    probe = f"https://127.0.0.1:{gcs['ports'][0]['containerPort']}{gcs['readinessProbe']['httpGet']['path']}"
    assert urllib.request.urlopen(probe, context=ssl._create_unverified_context()).status == 200
    (redis,) = containers("kuberay/redis.yaml")
    home.spawn(shutil.which("redis-server"), *redis["command"][1:]).says("Ready to accept")


def test_systemd(home):
    command_lines = []
    for name in ("gcs", "raylet"):
        text = (DEPLOY / f"systemd/muster-{name}.service").read_text().replace("/usr/local/bin", str(BIN))
        unit = home.directory / f"muster-{name}.service"
        unit.write_text(text.replace("/etc/muster", str(DEPLOY / "systemd")))
        assert check("systemd-analyze", "verify", unit) == ""
        command_lines.append(shlex.split(re.search("^ExecStart=(.*)", unit.read_text(), re.M)[1]))
    form_a_cluster(home, *command_lines)


def start_prometheus(home, gcs, token):
    """`gcs` has an address for the target of one of its jobs. Returns a function that evaluates a query."""
    folder = shutil.copytree(DEPLOY / "prometheus", home.directory / "prometheus", dirs_exist_ok=True)
    (folder / "token").write_text(token)
    config = folder / "prometheus.yml"
    config.write_text(
        re.sub(
            r'"([a-z-]+):\d+"',
            lambda it: gcs.get(it[1], "127.0.0.1:1").join('""'),
            config.read_text().replace("15s", "1s"),
        )
    )
    check("promtool", "check", "config", config)
    flags = f"--config.file={config}", "--web.listen-address=127.0.0.1:9090", "--storage.tsdb.path=tsdb"
    home.spawn(shutil.which("prometheus"), *flags).says("ready")
    return lambda query: check("promtool", "query", "instant", "http://127.0.0.1:9090", query)


def test_prometheus_scrapes_over_tls_and_every_alert_and_panel_names_real_metrics(home):
    leader = Group(home).start().leader
    home.add_node("a")
    (home.directory / "prometheus").mkdir()
    with urllib.request.urlopen(f"https://{leader.address}/ca.crt", context=ssl._create_unverified_context()) as reply:
        (home.directory / "prometheus/ca.crt").write_bytes(reply.read())
    ask = start_prometheus(home, {"head": leader.address}, home.muster("token", "create", "--user=p", "--role=viewer"))

    exposed = http_get(f"http://{leader.address}/metrics", home.token)[1]
    panels = json.loads((DEPLOY / "grafana/muster.json").read_text())["panels"]
    queries = [target["expr"].replace("$instance", ".*") for panel in panels for target in panel["targets"]]
    queries += [
        rule["expr"] for rule in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    ]
    # tests/ray/test_muster_commands.py finds Ray's metrics on a GCS that Ray started.
    for name in set(re.findall(r"\b(?:muster|process)_(?!ray_)\w+", " ".join(queries))):
        assert re.search(rf"^{name}\b", exposed, re.M), name

    eventually(lambda: "=> 1 " in ask('muster_nodes{state="alive"}'))
    for query in queries:
        ask(query)


def test_a_fleet_that_dies_raises_alerts_and_a_healthy_one_raises_none(home):
    def case(alive, slowed, firing):
        series = {'muster_nodes{state="alive"}': alive, "muster_deaths_slowed": slowed}
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "44m", "exp_samples": expected}],
        }

    cases = [
        case("5x50", "0x50", []),
        case("5x40 3x10", "0x50", ["MusterFleetShrank"]),
        case("5x40 0x10", "0x39 1 0x10", ["MusterNoNodes", "MusterFleetShrank", "MusterMassSilence"]),
    ]
    tests = home.directory / "tests.yml"
    tests.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": cases}))
    check("promtool", "test", "rules", tests)


@pytest.mark.parametrize("program", ["gcs", "raylet"])
def test_shell_completions(home, program):
    script = (
        home.muster("completions", "bash", program)
        + f"COMP_WORDS=({program} --tok) COMP_CWORD=1; _{program} {program} --tok; echo $COMPREPLY"
    )
    assert check("bash", input=script) == "--token-file\n"


def test_every_table_and_every_flag_is_in_the_manual(site):
    limits, configuration = ((ROOT / "docs" / name).read_text() for name in ("limits.md", "configuration.md"))
    assert [table["name"] for table in site.json("status")["tables"] if f"`{table['name']}`" not in limits] == []
    flags = re.findall(
        r"^ +(--[a-z-]+)", "".join(site.execute(daemon, "--help").stdout.decode() for daemon in ("gcs", "raylet")), re.M
    )
    assert len(flags) > 30
    assert [flag for flag in flags if f"`{flag}" not in configuration] == []
