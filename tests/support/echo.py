"""python echo.py PORT: an upstream server that describes each request that it gets."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if "flood" in self.path:
            print(("x" * 999 + "\n") * 5000, flush=True)
        if "slowly" in body:
            time.sleep(2)
        seen = {"path": self.path, "body": body, "pid": os.getpid(), "mark": os.getenv("MARK")}
        seen["headers"] = {name.lower(): value for name, value in self.headers.items()}
        self.send_response(418 if "teapot" in self.path else 200)
        self.end_headers()
        self.wfile.write(json.dumps(seen).encode())

    do_POST = do_GET


if __name__ == "__main__":
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])  # A grandchild.
    print("echo is starting", flush=True)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Echo).serve_forever()
