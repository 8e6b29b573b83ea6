import asyncio

import httpx
import pytest

from ovswap.app.asgi import build_app
from ovswap.config.spec import Policy
from ovswap.errors import UnknownModel
from ovswap.runtime.monitoring.activity import Activity


class Runtime:
    """Has no model, and counts the look-ups that could walk the store or begin a conversion."""

    def __init__(self):
        self.policy, self.activity, self.searches = Policy(api_keys=("key",)), Activity(), 0

    async def find_model(self, name, version="", *, starts_work=True):
        self.searches += starts_work
        raise UnknownModel(name)


@pytest.mark.parametrize("path", ["/v3/models/a", "/v3/v1/models/a", "/v2/models/a/ready"])
def test_only_a_request_with_a_key_may_start_work(path, monkeypatch):
    monkeypatch.setattr("ovswap.api.admin.metrics.Metrics", lambda runtime: None)
    runtime = Runtime()

    async def searches_after(headers):
        transport = httpx.ASGITransport(build_app(runtime))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            assert (await client.get(path, headers=headers)).status_code == 404
        return runtime.searches

    assert asyncio.run(searches_after({})) == 0
    assert asyncio.run(searches_after({"x-api-key": "key"})) == 1
