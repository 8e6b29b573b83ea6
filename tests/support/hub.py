"""A Hugging Face endpoint on loopback that serves local folders."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

COMMIT = "c" * 40
_POLL_SECONDS = 0.02
"""How long a shutdown may go unnoticed."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers.get("Range")))
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        folder = hub.folders.get("/".join(parts[:2]))
        revision = parts[3] if len(parts) > 3 else "main"
        commit, folder = hub.revisions.get(revision) or (COMMIT, folder)
        if folder and hub.outages.get(self.command):  # The library also asks for other things.
            self.reply(hub.outages[self.command].pop(), b"", {"Retry-After": 1})
        elif revision not in ("main", commit, *hub.revisions):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            self.reply(401, b"")
        elif folder is None:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif self.path.startswith("/api/"):
            found = filter(Path.is_file, folder.rglob("*"))
            sizes = {f.relative_to(folder).as_posix(): f.stat().st_size for f in found} | hub.sizes
            files = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            listing = {"id": "/".join(parts[:2]), "sha": commit, "siblings": files}
            self.reply(200, json.dumps(listing).encode())
        elif not (file := folder.joinpath(*map(unquote, parts[4:]))).exists():
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            content = file.read_bytes()
            headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": commit}
            start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            if hub.damaged and content:
                content = content[:-1] + bytes([content[-1] ^ 1])
            self.reply(206 if start else 200, content[start:], headers)

    do_HEAD = do_GET

    def reply(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content[: 50 << 20])
                if len(content) > 50 << 20:
                    self.server.flowing.wait()
                self.wfile.write(content[50 << 20 :])

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def local_hub(folders, cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folders, hub.requests, hub.token, hub.damaged = folders, [], None, False
        hub.outages = {}  # By method, the statuses with which to answer the next requests.
        hub.revisions = {}  # By branch and by commit: the commit, and its folder.
        hub.sizes = {}  # What the listing says instead of the truth.
        hub.flowing = threading.Event()
        hub.flowing.set()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        hub.environment = {"HF_ENDPOINT": endpoint, "HF_HOME": str(cache)}
        threading.Thread(target=hub.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
