"""Servers on loopback for the real clients to talk to: moto's S3, a stand-in for the Hub, and plain HTTP."""

import hashlib
import json
import logging
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from werkzeug.serving import make_server
from werkzeug.utils import redirect
from werkzeug.wrappers import Request, Response

BUCKET = "robots"
KEYS = {"key": "dummy-key-id", "secret": "dummy-secret-key"}


class Server:
    """A WSGI app behind a gate that records requests, and can delay or fail them."""

    def __init__(self, app):
        self.app, self.url = app, None
        self.reset()

    def reset(self):
        self.requests, self.bytes_sent, self.delay_s = [], 0, 0.0
        self.fails = lambda request: False
        self.failure_status = 503
        self.failure_headers = {}
        self.failure_body = None

    def fetched(self, ending=""):
        """The paths of the GET requests so far."""
        return [path for method, path in self.requests if method == "GET" and path.endswith(ending)]

    def __call__(self, environ, start_response):
        request = Request(environ, shallow=True)
        self.requests.append((request.method, request.path))
        time.sleep(self.delay_s)
        if self.fails(request):
            response = Response(self.failure_body, self.failure_status, self.failure_headers)
        else:
            response = Response.from_app(self.app, environ)
        if request.method == "GET":
            self.bytes_sent += len(response.get_data())
        return response(environ, start_response)


@contextmanager
def serving(app, host="127.0.0.1"):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    gate = Server(app)
    server = make_server(host, 0, gate, threaded=True)
    gate.url = f"http://{host}:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield gate
    finally:
        server.shutdown()
        server.server_close()


def s3_options(url):
    return {"endpoint_url": url, "client_kwargs": {"region_name": "us-east-1"}, **KEYS}


@contextmanager
def s3_server():
    """With `options` for robowin, and `upload(path, key)`, which takes a file or a folder and gives its URI."""
    import s3fs
    from moto.server import create_backend_app

    with serving(create_backend_app("s3")) as server:
        server.options = s3_options(server.url)
        server.client = s3fs.S3FileSystem(**server.options, skip_instance_cache=True)
        server.client.call_s3("create_bucket", Bucket=BUCKET)

        def upload(path, key):
            server.client.pipe({f"{BUCKET}/{key}/{name}".removesuffix("/."): data for name, data in _files(path)})
            return f"s3://{BUCKET}/{key}"

        server.upload = upload
        yield server


def s3_environment(server):
    """The variables that lead a command, which takes no options for storage, to `server` and nowhere else."""
    keys = {"AWS_ACCESS_KEY_ID": KEYS["key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret"]}
    return {"AWS_ENDPOINT_URL": server.url, "AWS_DEFAULT_REGION": "us-east-1", **keys}


def s3_contents(server, uri):
    """Every object below `uri`, with its bytes."""
    server.client.invalidate_cache()
    root = uri.removeprefix("s3://")
    return {path.removeprefix(f"{root}/"): server.client.cat_file(path) for path in server.client.find(root)}


def _files(path):
    files = [file for file in [Path(path), *Path(path).rglob("*")] if file.is_file()]
    return [(file.relative_to(path).as_posix(), file.read_bytes()) for file in files]


def _download(request, data, **headers):
    response = Response(data, headers=headers, mimetype="application/octet-stream")
    response.set_etag(hashlib.sha1(data).hexdigest())
    return response.make_conditional(request, accept_ranges=True, complete_length=len(data))


def static_files(folder):
    """An app that serves ranges of files, and pages that list folders."""

    @Request.application
    def app(request):
        path = Path(folder, request.path.lstrip("/"))
        if path.is_dir():
            links = (f'<a href="{entry.name}{"/" * entry.is_dir()}">link</a>' for entry in path.iterdir())
            return Response("".join(links), mimetype="text/html")
        return _download(request, path.read_bytes()) if path.is_file() else Response(status=404)

    return app


class Hub:
    """The few routes of the Hub that reading uses, for one repository. With a `token`, it is private.

    Like the real one, it pages its listings, has quotas for API calls and for files in windows of five minutes, and
    redirects to URLs that expire for videos and Parquet. Those are served by `cdn`, at `cdn_url`. Time is `clock()`.
    """

    ID = "acme/toy"
    WINDOW_S = 300
    URL_LIFETIME_S = 3600

    def __init__(self):
        self.commits, self.refs, self.token = {}, {}, None
        self.page_size = 1000
        self.quotas = {"api": 500, "resolvers": 3000}
        self.calls = Counter()
        self.clock = time.monotonic
        self.cdn_url = None

    def push(self, folder, *refs):
        """Make a commit of `folder`, which the branches or tags `refs` then name."""
        files = dict(_files(folder))
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys(refs, commit)
        return commit

    @Request.application
    def __call__(self, request):
        kind = "api" if request.path.startswith("/api/") else "resolvers"
        window, elapsed = divmod(int(self.clock()), self.WINDOW_S)
        self.calls[kind, window] += 1
        if self.calls[kind, window] > self.quotas[kind]:
            return Response(status=429, headers={"RateLimit": f'"{kind}";r=0;t={self.WINDOW_S - elapsed}'})
        repository, _, route = request.path.partition(self.ID)
        if repository not in ("/api/datasets/", "/datasets/") or not self._admits(request):
            return _refusal(401, "RepoNotFound")
        kind, revision, name = [*route.lstrip("/").split("/", 2), "", ""][:3]
        commit = self.refs.get(revision or "main", revision)
        if commit not in self.commits:
            return _refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if kind == "resolve":
            return self._resolve(request, commit, name) if name in files else _refusal(404)
        if kind == "tree":
            entries = _tree(files, name, request.args.get("recursive", "").lower() == "true")
            return self._page(request, entries) if entries else _refusal(404)
        if kind == "paths-info":
            return _json([entry for entry in _tree(files, "", True) if entry["path"] in request.form.getlist("paths")])
        return _json({"id": self.ID, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    @Request.application
    def cdn(self, request):
        if self.clock() > float(request.args["Expires"]) or "Authorization" in request.headers:
            return Response(status=403)
        _, commit, name = request.path.split("/", 2)
        return _download(request, self.commits[commit][name])

    def _resolve(self, request, commit, name):
        data = self.commits[commit][name]
        if not name.endswith((".mp4", ".parquet")):
            return _download(request, data, **{"X-Repo-Commit": commit})
        response = redirect(f"{self.cdn_url}/{commit}/{name}?Expires={self.clock() + self.URL_LIFETIME_S}")
        response.headers["X-Repo-Commit"] = commit
        response.headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        response.headers["X-Linked-Size"] = len(data)
        return response

    def _page(self, request, entries):
        start = int(request.args.get("cursor", 0))
        stop = start + self.page_size
        response = _json(entries[start:stop])
        if stop < len(entries):
            query = f"recursive={request.args.get('recursive', '')}&cursor={stop}"
            response.headers["Link"] = f'<{request.base_url}?{query}>; rel="next"'
        return response

    def _admits(self, request):
        return self.token is None or request.headers.get("Authorization") == f"Bearer {self.token}"


def _tree(files, folder, recursive):
    folders = {name[:at] for name in files for at, character in enumerate(name) if character == "/"}
    entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(folders)]
    entries += [
        {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for name, data in files.items()
    ]
    prefix = f"{folder}/" if folder else ""
    below = [entry for entry in entries if entry["path"].startswith(prefix)]
    return [entry for entry in below if recursive or "/" not in entry["path"].removeprefix(prefix)]


def _json(value):
    return Response(json.dumps(value), mimetype="application/json")


def _refusal(status, code="EntryNotFound"):
    return Response(status=status, headers={"X-Error-Code": code})
