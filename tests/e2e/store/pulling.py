"""Ways to pull a model, and to see what the store then holds."""

import json
import os
import subprocess

from support.models import OVSWAP, run_ovswap
from support.server import eventually


def listed(home):
    return [m["id"] for m in json.loads(run_ovswap(home, "list", "--json").stdout)["models"]]


def start_pull(home, model, stderr=None, **environment):
    environment = {**os.environ, "OVSWAP_HOME": str(home), **environment}
    return subprocess.Popen([*OVSWAP, "pull", model], env=environment, stderr=stderr)


def pull_through(server, **body):
    server.http.post("/api/pulls", json=body).raise_for_status()

    def ended():
        (pull,) = [
            p for p in server.http.get("/api/pulls").json()["pulls"] if p["model"] == body["model"]
        ]
        return pull["state"] != "pulling" and pull

    return eventually(ended, 300)
