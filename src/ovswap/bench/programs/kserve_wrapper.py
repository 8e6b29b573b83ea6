"""python -m ovswap.bench.programs.kserve_wrapper FILE --http_port N --grpc_port N

A baseline: the least that a team would write to serve one OpenVINO model with KServe's library.
"""

import sys
from typing import Any

import kserve
import openvino as ov

from ovswap.system import host


class Wrapper(kserve.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("resnet")
        self._model = ov.compile_model(sys.argv[1], "CPU")
        self.ready = True

    def predict(self, payload: Any, headers: Any = None) -> Any:
        logits = self._model(payload.inputs[0].as_numpy())[0]
        output = kserve.InferOutput("logits", list(logits.shape), "FP32")
        output.set_data_from_numpy(logits, binary_data=True)
        return kserve.InferResponse(payload.id or "", self.name, [output], use_binary_outputs=True)


host.die_with_parent()
kserve.ModelServer(enable_latency_logging=False).start([Wrapper()])
