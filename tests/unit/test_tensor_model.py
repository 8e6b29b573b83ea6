import sys
import threading

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ovswap.protocol.loading import HandlerFile, Load
from ovswap.protocol.tensors import Infer
from ovswap.system import host
from ovswap.worker.tensors.model import TensorModel


def test_a_handler_may_make_a_scalar_of_a_list_of_instances(tmp_path, monkeypatch):
    # A handler takes over these in its worker.
    monkeypatch.setattr(host, "end_descendants_at_exit", lambda: None)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    x = ops.parameter([], np.float32, name="x")
    ov.save_model(ov.Model([ops.negative(x)], [x]), file := tmp_path / "model.xml")
    (script := tmp_path / "handler.py").write_text(
        "def preprocess(body, model): return {'x': sum(body['instances'])}"
    )
    handler = HandlerFile(file=str(script), model_folder=str(tmp_path))
    fields = {"task": "tensors", "engine": "batched", "device": "CPU", "kv_tokens": 1}
    model = TensorModel(Load(path=str(file), handler=handler, **fields))
    job = Infer(form="rows", buffers=[b"[1, 2]"], body=b'{"instances": [1, 2]}')
    assert model.threads.submit(model.infer, job).result().buffers == [b"-3.0"]
