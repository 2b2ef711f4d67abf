"""A loopback server of files, with the faults of real mirrors."""

import gzip
from http.server import BaseHTTPRequestHandler


class Mirrors(BaseHTTPRequestHandler):
    """Serves the server's `files` under /good, and fails in some way under each other folder."""

    def do_GET(self):
        _, behaviour, name = self.path.split("/")
        self.server.requests.append(behaviour)
        content = self.server.files[name]
        if behaviour == "html":
            content = b"<html><body>Please log in</body></html>"
        if behaviour == "altered":
            unpacked = gzip.decompress(content)
            content = gzip.compress(unpacked[:-1] + bytes([unpacked[-1] ^ 1]), 1)
        is_first_or_second = self.server.requests.count(behaviour) <= 2
        if behaviour == "busy" or (behaviour == "busy-twice" and is_first_or_second):
            self.send_error(503)
            return
        if behaviour == "hangs-up-twice" and is_first_or_second:
            return
        if behaviour == "cut-twice" and is_first_or_second:
            behaviour = "cut"
        if behaviour == "packed-again":
            content = gzip.compress(content)
        self.send_response(403 if behaviour == "forbidden" else 200)
        if behaviour in ("called-packed", "packed-again"):
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if behaviour != "forbidden":
            self.wfile.write(content[: len(content) // 2] if behaviour == "cut" else content)

    def log_message(self, *args):
        pass
