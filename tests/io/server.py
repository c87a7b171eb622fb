"""A mock HTTP and S3 server of one directory, on the loopback interface.

It runs in its own process, since GDAL may hold the GIL while it waits.
"""

import base64
import json
import re
import sys
import threading
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

ROOT = Path(sys.argv[-1])
LOCK = threading.Lock()
rules: dict = {}
counts = {"requests": 0, "bytes": 0, "signed": 0}


class Handler(BaseHTTPRequestHandler):
    """Serves files by the current rules. A POST sets them, and returns the counts since the last.

    `fault` is a status, "drop" or "truncate". It hits every `every`-th request, up to request
    `until`, whose path contains `only`. A truncated body has `keep` bytes. The other rules are
    `token`, `login`, `requester_pays`, `no_head`, `no_ranges` and `no_version`.
    """

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        new_rules = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(counts).encode()
        rules.clear()
        rules.update(new_rules)
        counts.update(dict.fromkeys(counts, 0))
        self.respond(200, body)

    def do_GET(self):
        name, _, query = self.path.partition("?")
        path = ROOT / unquote(name).lstrip("/")
        fault = self.choose_fault()
        if fault == "drop":
            return
        if isinstance(fault, int):
            self.respond(fault)
        elif "login" in rules and "session=a/b=" not in self.headers.get("Cookie", ""):
            self.redirect_through_login()
        elif self.is_forbidden(query):
            self.respond(403)
        elif "list-type" in query:
            self.respond(200, list_bucket(path, parse_qs(query).get("prefix", [""])[0]))
        elif path.is_file():
            self.send_file(path, truncate=fault == "truncate")
        else:
            self.respond(404)

    do_HEAD = do_GET

    def choose_fault(self):
        with LOCK:
            counts["requests"] += 1
            counts["signed"] += "AWS4" in self.headers.get("Authorization", "")
            number = counts["requests"]
        is_due = number % rules.get("every", 1) == 0 and number <= rules.get("until", number)
        return rules.get("fault") if is_due and rules.get("only", "") in self.path else None

    def is_forbidden(self, query):
        return (
            rules.get("token", "") not in query + self.headers.get("Authorization", "")
            or (rules.get("no_head") and self.command == "HEAD")
            or (rules.get("requester_pays") and "x-amz-request-payer" not in self.headers)
        )

    def redirect_through_login(self):
        """Act as NASA's servers do: a login page takes a password and sets a cookie."""
        expected = "Basic " + base64.b64encode(rules["login"].encode()).decode()
        if not self.path.startswith("/login/"):
            self.respond(302, headers={"Location": f"/login{self.path}"})
        elif self.headers.get("Authorization") == expected:
            location = self.path.removeprefix("/login")
            self.respond(302, headers={"Location": location, "Set-Cookie": "session=a/b=; Path=/"})
        else:
            self.respond(401)

    def send_file(self, path, truncate):
        status, stat, headers = 200, path.stat(), {}
        if not rules.get("no_version"):
            headers["ETag"] = f'"{stat.st_mtime_ns}"'
            headers["Last-Modified"] = formatdate(stat.st_mtime, usegmt=True)
        span = range(stat.st_size)
        requested = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if requested and not rules.get("no_ranges"):
            first, last = requested.groups()
            span = span[int(first) : int(last or len(span)) + 1] if first else span[-int(last) :]
            if not span:
                self.respond(416)
                return
            status = 206
            headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{stat.st_size}"
        with path.open("rb") as file:
            file.seek(span.start)
            body = file.read(len(span))
        sent_count = rules.get("keep", len(body) // 2) if truncate else None
        self.respond(status, body, headers, sent_count)

    def respond(self, status, body=b"", headers=None, sent_count=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        with suppress(OSError):
            self.end_headers()
            if self.command == "GET":
                counts["bytes"] += len(body[:sent_count])
            if self.command != "HEAD":
                self.wfile.write(body[:sent_count])


def list_bucket(bucket, prefix):
    entries = []
    for path in bucket.rglob("*"):
        key = path.relative_to(bucket).as_posix()
        if path.is_file() and key.startswith(prefix):
            entries.append(
                f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size>"
                f"<ETag>{path.stat().st_mtime_ns}</ETag></Contents>"
            )
    return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
