"""A stand-in for S3 on loopback, with just what s3fs asks of it for small files."""

import contextlib
import hashlib
import http.server
import threading
from urllib import parse
from xml.sax.saxutils import escape

DATE = "Thu, 01 Jan 2026 00:00:00 GMT"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        self.change(lambda: self.server.objects.__setitem__(self.key, content))

    def do_DELETE(self):
        self.change(lambda: self.server.objects.pop(self.key, None))

    def do_GET(self):
        if self.server.is_busy(self):
            return self.answer(503, b"<Error><Code>ServiceUnavailable</Code></Error>")
        content = None if "list-type" in self.query else self.server.objects.get(self.key)
        if content is None and not self.server.may_list:
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        if "list-type" in self.query:
            return self.answer(200, self.listing().encode())
        if content is None:
            return self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")
        return self.answer(200, content, ETag=tag(content), **{"Last-Modified": DATE})

    do_HEAD = do_GET  # noqa: N815

    @property
    def key(self):
        return parse.unquote(parse.urlsplit(self.path).path).removeprefix("/bucket/")

    @property
    def query(self):
        return dict(parse.parse_qsl(parse.urlsplit(self.path).query))

    def change(self, apply):
        if self.server.is_busy(self):
            return self.answer(503, b"<Error><Code>ServiceUnavailable</Code></Error>")
        if not self.path.startswith("/bucket/"):
            return self.answer(404, b"<Error><Code>NoSuchBucket</Code></Error>")
        if self.server.is_read_only:
            return self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
        apply()
        self.server.history.append(dict(self.server.objects))
        return self.answer(200, b"", ETag=tag(self.server.objects.get(self.key, b"")))

    def listing(self):
        prefix = self.query.get("prefix", "")
        entries = [
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
            f"<ETag>{tag(content)}</ETag></Contents>"
            for key, content in sorted(self.server.objects.items())
            if key.startswith(prefix)
        ]
        count = f"<KeyCount>{len(entries)}</KeyCount><IsTruncated>false</IsTruncated>"
        return f"<ListBucketResult>{count}{''.join(entries)}</ListBucketResult>"

    def answer(self, status, content, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *words):
        pass


def tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def reset(server):
    """Empties the bucket. `is_busy` is given each request, and says whether it gets a 503."""
    server.objects, server.history, server.is_read_only, server.may_list = {}, [], False, True
    server.is_busy = lambda request: False


@contextlib.contextmanager
def serving():
    """Yields the server. It has its `objects` by key, and their `history` after each change."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        reset(server)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.variables = {
            "AWS_ENDPOINT_URL": server.url,
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # botocore would pause for up to a second.
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
