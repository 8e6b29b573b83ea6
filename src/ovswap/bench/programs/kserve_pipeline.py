"""python -m ovswap.bench.programs.kserve_pipeline HUB_ID --http_port N --grpc_port N

A baseline: transformers' pipeline for a classifier, inside a `kserve.Model`.
"""

import base64
import io
import json
import sys
from typing import Any

import kserve
from PIL import Image

from ovswap.programs.torch_imports import hide_broken_torchvision
from ovswap.system import host

_TASKS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
}


class Wrapper(kserve.Model):  # type: ignore[misc]
    def __init__(self, source: str) -> None:
        import transformers

        super().__init__("classifier")
        (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
        task: Any = next(task for end, task in _TASKS.items() if architecture.endswith(end))
        options: Any = {"aggregation_strategy": "simple"} if "token" in task else {}
        self._pipeline = transformers.pipeline(task, source, device="cpu", **options)
        self.ready = True

    def predict(self, payload: Any, headers: Any = None) -> Any:
        inputs = [
            each if isinstance(each, str) else Image.open(io.BytesIO(base64.b64decode(each["b64"])))
            for each in payload["instances"]
        ]
        # The scores of entities are NumPy's floats, which KServe cannot write as JSON.
        return json.loads(json.dumps({"predictions": self._pipeline(inputs)}, default=float))


host.die_with_parent()
hide_broken_torchvision()
kserve.ModelServer(enable_latency_logging=False).start([Wrapper(sys.argv[1])])
