"""KServe's and Triton's clients in one process, though their protobuf names are the same."""

from unittest import mock

import kserve
from google.protobuf import descriptor_pool, symbol_database

_pool = descriptor_pool.DescriptorPool()
with (
    mock.patch.object(descriptor_pool, "Default", lambda: _pool),
    mock.patch.object(symbol_database.Default(), "pool", _pool),
):
    import tritonclient.grpc as triton_grpc
    import tritonclient.http as triton_http

__all__ = ["kserve", "triton_grpc", "triton_http"]
