"""Downloads from a web server and from the model hub, against servers on loopback."""

import contextlib
import gzip
import http.server
import threading
import time

import huggingface_hub.constants
import numpy as np
import pytest

from haiku_models import stores
from haiku_models.data import safetensors_files
from haiku_models.errors import UsageError
from haiku_models.stores import retries

CONTENT = np.random.default_rng(0).bytes(2**17)
EARLY, LATE = "Thu, 01 Jan 2015 00:00:00 GMT", "Fri, 02 Jan 2015 00:00:00 GMT"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `content` at any path, unless a request takes the next of its method's `faults`."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        faults = self.server.faults[self.command]
        with contextlib.suppress(ConnectionError):
            (faults.pop(0) if faults else Handler.serve)(self)

    do_HEAD = do_CONNECT = do_GET  # noqa: N815

    def serve(self, send=lambda out, body: out.write(body)):
        content, headers = self.server.content, dict(self.server.headers)
        start = 0
        if self.headers["Range"] and self.headers["If-Range"] in headers.values():
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.begin(206 if start else 200, {"Content-Length": len(content) - start, **headers})
        if self.command == "GET":
            send(self.wfile, content[start:])

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()


def answer(status, headers=()):
    return lambda request: request.begin(status, {"Content-Length": 0, **dict(headers)})


def cut_short(request):
    request.serve(lambda out, body: out.write(body[: 2**15]))


def stalled(request):
    request.serve(lambda out, body: (out.write(body[: 2**15]), request.server.ended.wait()))


def silent(request):
    request.server.ended.wait()


@pytest.fixture
def server(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(stores, "_FRESH_SECONDS", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.content, own.headers, own.requests = CONTENT, {"ETag": '"1"'}, []
        own.faults, own.ended = {"HEAD": [], "GET": [], "CONNECT": []}, threading.Event()
        own.address = f"http://127.0.0.1:{own.server_port}"
        own.url = f"{own.address}/t.bin?sig=hush-hush"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.ended.set()
        own.shutdown()


def gets(server):
    return [headers["Range"] for method, _, headers in server.requests if method == "GET"]


def test_a_download_outlasts_every_limit_while_bytes_arrive(server, monkeypatch):
    def trickle(out, body):
        for part in np.array_split(np.frombuffer(body, np.uint8), 30):
            out.write(part.tobytes())
            time.sleep(0.05)

    monkeypatch.setattr(retries, "SILENT_SECONDS", 1)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0)
    server.faults["GET"] = [lambda request: request.serve(trickle)]
    assert stores.local(server.url).read_bytes() == CONTENT


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": EARLY}])
def test_a_download_goes_on_from_where_it_stalled_or_broke_off(server, monkeypatch, headers):
    monkeypatch.setattr(retries, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)  # Progress renews it.
    server.headers, server.faults["GET"] = headers, [cut_short, stalled, cut_short]
    assert stores.local(server.url).read_bytes() == CONTENT
    assert gets(server) == [None, *(f"bytes={part * 2**15}-" for part in (1, 2, 3))]


@pytest.mark.parametrize("tags", [('"1"', '"2"'), ('W/"1"', 'W/"1"'), ("", "")])
def test_two_versions_are_never_joined(server, tags):
    def replaced(request):
        server.content, server.headers = CONTENT[::-1], {"ETag": tags[1]}
        request.serve()

    server.headers, server.faults["GET"] = {"ETag": tags[0]}, [cut_short, replaced]
    assert stores.local(server.url).read_bytes() == CONTENT[::-1]


def test_a_busy_server_is_asked_again_as_late_as_it_says(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    server.faults["HEAD"] = [answer(429, {"Retry-After": 7})]
    server.faults["GET"] = [answer(503), answer(502), lambda request: None]
    assert stores.local(server.url).read_bytes() == CONTENT
    assert pauses == [7, 0.001, 0.002, 0.004]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (answer(403), "HTTP 403 Forbidden"),
        (answer(429, {"Retry-After": 3600}), "HTTP 429 Too Many Requests"),
        (answer(503), "HTTP 503 Service Unavailable"),
        (silent, "no answer in time"),
    ],
)
def test_a_failure_is_told_and_leaves_the_copy(server, monkeypatch, caplog, fault, cause):
    copy = stores.local(server.url)
    with monkeypatch.context() as patch:
        patch.setattr(retries, "SILENT_SECONDS", 0.5)
        patch.setattr(retries, "PATIENCE_SECONDS", 0.02)
        server.faults |= {"HEAD": [fault] * 99, "GET": [fault] * 99}
        with pytest.raises(UsageError, match=cause) as raised:
            stores.local(server.url)
    assert "hush" not in str(raised.value) + caplog.text
    server.faults |= {"HEAD": [], "GET": []}
    server.requests.clear()
    assert stores.local(server.url) == copy
    assert (copy.read_bytes(), gets(server)) == (CONTENT, [])


def test_a_time_alone_tells_whether_the_file_has_changed(server):
    def read(content, **headers):
        server.content, server.headers = content, {"Last-Modified": LATE} | headers
        return stores.local(server.url).read_bytes()

    assert [read(b"a", Date=LATE), read(b"b"), read(b"b")] == [b"a", b"b", b"b"]
    assert len(gets(server)) == 2  # The first had been written in the second that it was read.
    assert read(b"c", **{"Last-Modified": EARLY}) == b"c"


def test_a_server_may_refuse_head_redirect_and_compress(server):
    server.content, server.headers = gzip.compress(CONTENT), {"Content-Encoding": "gzip"}
    server.faults |= {"HEAD": [answer(403)], "GET": [answer(302, {"Location": "/moved"})]}
    assert stores.local(server.url).read_bytes() == CONTENT


def test_the_proxies_of_the_environment_are_used(server, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("http_proxy", server.address)
    monkeypatch.setenv("HTTPS_PROXY", server.address)
    assert stores.local(server.url).read_bytes() == CONTENT
    assert server.requests[-1][1] == server.url  # A proxy is given the whole URL.
    server.faults["CONNECT"] = [answer(407)]
    with pytest.raises(UsageError, match="407 Proxy Authentication Required"):
        stores.local(server.url.replace("http:", "https:"))
    assert server.requests[-1][:2] == ("CONNECT", f"127.0.0.1:{server.server_port}")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(answer(503), "HTTP 503"), (answer(429), "HTTP 429"), (silent, "no answer")],
)
def test_the_hub_is_tried_again_but_not_for_ever(server, monkeypatch, fault, cause):
    settings = {
        "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/{revision}/{filename}",
        "HF_HUB_CACHE": "hub",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 0.5,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    # The client would ask the real hub which programs to name in its requests.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    server.headers["X-Repo-Commit"] = "0" * 40
    server.faults["HEAD"] = [fault]
    assert safetensors_files.hub_file("pretrained", "a/b", "w").read_bytes() == CONTENT
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.02)
    server.faults["HEAD"] = [fault] * 99
    with pytest.raises(UsageError, match=f"could not be fetched from the model hub \\({cause}"):
        safetensors_files.hub_file("pretrained", "a/b", "other")
