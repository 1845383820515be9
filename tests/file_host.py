"""A loopback HTTP server with fault injection, for download tests."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server
        name = self.path.rsplit("/", 1)[-1]
        range_header = self.headers["Range"]
        host.requests.append((name, range_header))
        fault = host.faults.pop(0) if host.faults else None
        if fault == "500" or name not in host.files:
            return self.send_error(500 if fault else 404)
        content = b"<html>Please sign in to the network</html>" if fault == "page" else host.files[name]
        start = (
            int(range_header.removeprefix("bytes=").rstrip("-"))
            if range_header and fault != "no ranges"
            else 0
        )
        if start >= len(content):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        if fault != "half, no length":
            self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start : len(content) // 2 if str(fault).startswith("half") else None])

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_files(files):
    """Serve `files` (name: bytes). Each request pops one of `.faults`, and is logged in `.requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.files = files
        host.faults = []
        host.requests = []
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
