"""What the GCS tells Ray's tools of its own entities, under a real Ray."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import ray
from google.protobuf import json_format
from ray.core.generated.export_event_pb2 import ExportEvent
from testbed import MINOR, Testbed, eventually, get
from workloads import Tally


def live_and_die(bed):
    """Returns the log directory."""
    bed.add_node("head")
    bed.add_node("spare", cpus=0)
    logs = Path(bed.connect(runtime_env={"env_vars": {"A": "b"}}).address_info["session_dir"]) / "logs"
    actor = Tally.options(name="phoenix", max_restarts=1, max_task_retries=-1, resources={"head": 1}).remote()
    get(actor.pid.remote())
    ray.kill(actor, no_restart=False)
    eventually(lambda: get(actor.restarted.remote()))
    ray.kill(actor)
    bed.remove_node("spare", graceful=False)
    eventually(lambda: [node for node in ray.nodes() if not node["Alive"]])
    ray.shutdown()
    return logs


LIFE = ["DEPENDENCIES_UNREADY", "PENDING_CREATION", "ALIVE", "RESTARTING", "ALIVE", "DEAD"]


def test_rays_events_reach_a_collector_through_the_heads_agent():
    events = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            events.extend(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    def of(kind):
        return [event[kind] for event in events if kind in event and event["sourceType"] == "GCS"]

    def states(kind):
        return [change["state"] for event in of(kind) for change in event["stateTransitions"]]

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "RAY_enable_ray_event": "1",
            "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR": f"http://127.0.0.1:{server.server_port}",
            "RAY_DASHBOARD_AGGREGATOR_AGENT_EXPOSABLE_EVENT_TYPES": "ALL" if MINOR > 52 else "",
        }
        with Testbed(env={name: value for name, value in env.items() if value}) as bed:
            live_and_die(bed)
            eventually(lambda: states("driverJobLifecycleEvent") == ["CREATED", "FINISHED"])
        server.shutdown()
    assert states("actorLifecycleEvent") == LIFE
    assert states("nodeLifecycleEvent")[:3] == ["ALIVE", "ALIVE", "DEAD"]
    assert [(it["name"], it["className"]) for it in of("actorDefinitionEvent")] == [("phoenix", "Tally")]
    assert len(of("nodeDefinitionEvent")) == 2 and "env_vars" in str(of("driverJobDefinitionEvent"))
    assert set(states("workerLifecycleEvent")) == ({"ALIVE", "DEAD"} if MINOR >= 58 else set())


def test_export_events_are_written_in_rays_schema():
    with Testbed(env={"RAY_enable_export_api_write": "1"}) as bed:
        logs = live_and_die(bed)

        def read(kind):
            lines = (logs / f"export_events/event_EXPORT_{kind.upper()}.log").read_text().splitlines()
            events = [json.loads(line) for line in lines]
            for event in events:
                # Ray's own parser refuses a field that it lacks, and prints each that a writer must.
                data = json_format.ParseDict(event["event_data"], getattr(ExportEvent(), f"{kind}_event_data"))
                printed = json_format.MessageToDict(data, True, preserving_proto_field_name=True)
                assert printed == event["event_data"]
            return [event["event_data"] for event in events]

        eventually(lambda: [job["is_dead"] for job in read("driver_job")] == [False, True])
        assert [actor["state"] for actor in read("actor")] == LIFE
        assert read("actor")[-1]["death_cause"]["actor_died_error_context"]["reason"] == "RAY_KILL"
        assert [node["state"] for node in read("node")] == ["ALIVE", "ALIVE", "DEAD"]
