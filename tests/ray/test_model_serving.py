"""examples/model-serving, on Muster."""

import itertools
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT
from testbed import Testbed, eventually, http, unused_port


@pytest.fixture(scope="module")
def serving():
    with Testbed(storage="rocksdb", config={"task_events_max_num_task_in_gcs": 500}) as bed:
        bed.add_node("head")
        port = unused_port()
        bed.driver(f"""
            import sys
            sys.path.append({str(ROOT / "examples/model-serving")!r})
            import serving
            from ray import serve
            ray.cloudpickle.register_pickle_by_value(serving)
            serve.start(http_options={{"port": {port}}})
            serve.run(serving.app)
            report("ready")
            time.sleep(600)
        """).first_report()
        yield bed, f"http://127.0.0.1:{port}"


def register(url, name, **model):
    request = urllib.request.Request(
        f"{url}/models/{name}", json.dumps({"default": -99, **model}).encode(), method="PUT"
    )
    urllib.request.urlopen(request).close()


def predict(url, name, features):
    status, body = http(f"{url}/models/{name}/predict", features)
    assert status == 200, body
    return json.loads(body)


def test_requests_are_batched_and_go_to_the_replica_that_holds_their_model(serving):
    _, url = serving
    versions = itertools.count()

    def follows_its_model():
        # The first answer takes long enough, as a rule, for the router to hear who loaded the model.
        register(url, "double", weights=[2], default=next(versions), objective_ms=30_000, delay_ms=2000)
        holder = predict(url, "double", [0])["replica"]
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda x: predict(url, "double", [x]), range(16)))
        return {answer["replica"] for answer in answers} == {holder} and answers

    answers = eventually(follows_its_model)
    assert [answer["output"] for answer in answers] == [2 * x for x in range(16)]
    assert max(answer["batch_size"] for answer in answers) > 1
    assert [http(f"{url}/models/{name}/predict", [1, 2])[0] for name in ("double", "absent")] == [400, 404]

    # Two replicas hold four models between them, so going round six must load some again.
    for number in range(6):
        register(url, f"m{number}", weights=[number], objective_ms=30_000)
    rounds = [
        {answer["replica"]: answer["loads"] for answer in (predict(url, f"m{n}", [1]) for n in range(6))}
        for _ in range(2)
    ]
    assert any(loads > rounds[0].get(replica, 0) for replica, loads in rounds[1].items())


def test_predictions_are_right_through_a_kill_and_a_restart_of_the_gcs(serving):
    bed, url = serving
    register(url, "price", weights=[2, 0, -1], objective_ms=30_000)
    for step in (lambda: None, bed.kill_gcs, bed.start_gcs):
        step()
        assert [predict(url, "price", [x, 5, 3])["output"] for x in range(5)] == [-3, -1, 1, 3, 5]
        assert http(f"{url}/health")[0] == 200
    register(url, "price", weights=[1], objective_ms=30_000)
    assert predict(url, "price", [7])["output"] == 7


def test_the_gcs_stays_level_while_every_request_misses_its_deadline(serving):
    bed, url = serving
    register(url, "slow", weights=[1], objective_ms=10, delay_ms=200)
    levels = []
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            assert all(
                answer == {"output": -99, "default": True}
                for answer in pool.map(lambda x: predict(url, "slow", [x]), range(400))
            )
            levels.append(bed.gcs().memory_info().rss)
    # Workers report their tasks late, so the table of task events is full only in the second round.
    assert levels[-1] < levels[1] + (2 << 20), levels
