"""REST model serving with Ray Serve. Nothing here is particular to Muster, which is the point.

    muster ray install
    serve run serving:app

    curl -X PUT localhost:8000/models/price -d '{"weights": [2, 0, -1], "default": 0, "objective_ms": 100}'
    curl localhost:8000/models/price/predict -d '[1, 2, 3]'
    curl localhost:8000/health

Serve batches the requests, routes each to a replica that holds its model, and evicts the models that were used
least recently. A request that misses its model's latency objective gets the default answer, and is cancelled.
"""

import asyncio
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import JSONResponse

# On several machines, this must be a folder that they share.
MODELS = Path(os.environ.get("MODEL_DIR", "models")).absolute()
MODELS_PER_REPLICA = 2


@dataclass
class Model:
    """A linear model. `delay_ms` stands in for the time that a real one would take over a batch."""

    weights: list[float]
    default: float
    objective_ms: float = 100
    delay_ms: float = 0

    def __post_init__(self) -> None:
        self.weights = [float(weight) for weight in self.weights]
        self.default, self.objective_ms, self.delay_ms = map(float, (self.default, self.objective_ms, self.delay_ms))


def digest(text: str) -> str:
    """A file name that no user's text can escape from."""
    return hashlib.sha256(text.encode()).hexdigest()


def save(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(text)
    draft.replace(path)


def read_model(version: str) -> Model:
    return Model(**json.loads((MODELS / "versions" / version).read_text()))


@serve.deployment(num_replicas=2, max_ongoing_requests=32, max_queued_requests=256, ray_actor_options={"num_cpus": 0})
class Predictor:
    def __init__(self) -> None:
        self.loads = 0

    # A version is the digest of its model, so one that is loaded is never out of date.
    @serve.multiplexed(max_num_models_per_replica=MODELS_PER_REPLICA)  # type: ignore[untyped-decorator]
    async def load(self, version: str) -> Model:
        self.loads += 1
        return read_model(version)

    # Serve makes each batch of requests for one model.
    @serve.batch(max_batch_size=16, batch_wait_timeout_s=0.01)
    async def predict(self, batch: list[list[float]]) -> list[dict[str, Any]]:
        model = await self.load(serve.get_multiplexed_model_id())
        await asyncio.sleep(model.delay_ms / 1000)
        served = {"batch_size": len(batch), "replica": os.getpid(), "loads": self.loads}
        return [{"output": sum(w * x for w, x in zip(model.weights, row, strict=True)), **served} for row in batch]


@serve.deployment(max_ongoing_requests=256, ray_actor_options={"num_cpus": 0})
class Api:
    def __init__(self, predictor: DeploymentHandle[Any]) -> None:
        self.predictor = predictor

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            match request.method, request.url.path.strip("/").split("/"):
                case "GET", ["health"]:
                    return JSONResponse({"status": "ok"})
                case "PUT", ["models", name]:
                    return JSONResponse(self.register(name, Model(**await request.json())))
                case "POST", ["models", name, "predict"]:
                    return JSONResponse(await self.predict(name, [float(x) for x in await request.json()]))
        except FileNotFoundError:
            return JSONResponse({"error": "no such model"}, 404)
        except (TypeError, ValueError) as error:
            return JSONResponse({"error": str(error)}, 400)
        return JSONResponse({"error": "no such route"}, 404)

    def register(self, name: str, model: Model) -> dict[str, str]:
        text = json.dumps(asdict(model), allow_nan=False)
        save(MODELS / "versions" / digest(text), text)
        save(MODELS / "names" / digest(name), digest(text))
        return {"name": name, "version": digest(text)}

    async def predict(self, name: str, features: list[float]) -> dict[str, Any]:
        version = (MODELS / "names" / digest(name)).read_text()
        model = read_model(version)
        if len(features) != len(model.weights):
            raise ValueError(f"this model takes {len(model.weights)} features")
        response = self.predictor.options(multiplexed_model_id=version).predict.remote(features)
        try:
            return {**await asyncio.wait_for(response, model.objective_ms / 1000), "default": False}
        except (TimeoutError, serve.exceptions.BackPressureError):
            # Without this, work that nobody waits for would pile up behind the replicas.
            response.cancel()  # type: ignore[no-untyped-call]
            return {"output": model.default, "default": True}


app = Api.bind(Predictor.bind())  # type: ignore[attr-defined]
