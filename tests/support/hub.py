"""A stand-in for the Hub on loopback, from which its real client downloads."""

import collections
import contextlib
import functools
import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub

COMMIT = "ab" * 20
REPO = "org/name"


class Hub:
    """Has one model, whose files are those of `folder`. While `is_open` is clear, weight files do not arrive."""

    def __init__(self, folder, commit=COMMIT):
        self.folder, self.commit, self.sent, self.status = folder, commit, collections.Counter(), 200
        self.is_open, self.is_asked_for_weights = threading.Event(), threading.Event()
        self.is_open.set()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, self))
        self._server.handle_error = lambda *details: None  # Tests kill clients in the middle of a request.
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,)).start()

    def files(self):
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def download(self, names=None, **where):
        """As `hf download` does."""
        for name in names or self.files():
            huggingface_hub.hf_hub_download(REPO, name, endpoint=self.endpoint, token=False, **where)
        return where.get("local_dir") or where["cache_dir"] / "models--org--name" / "snapshots" / self.commit

    def close(self):
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def __init__(self, hub, *arguments):
        self._hub = hub
        super().__init__(*arguments)

    def _answer(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": self._hub.commit, "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def do_HEAD(self):
        hub, path = self._hub, urllib.parse.unquote(self.path.partition("?")[0])
        if hub.status != 200:
            return self._answer(b"", hub.status)
        if f"/{REPO}/" not in f"{path}/":
            return self._answer(b"", 404, **{"X-Error-Code": "RepoNotFound"})
        files = hub.files()
        if "/tree/" in path:
            return self._answer(json.dumps([_tree_entry(*file) for file in files.items()]).encode())
        if path.startswith("/api/"):
            if path.partition("/revision/")[2] not in ("", "main", hub.commit):
                return self._answer(b"", 404, **{"X-Error-Code": "RevisionNotFound"})
            return self._answer(json.dumps({"id": REPO, "sha": hub.commit}).encode())
        content = files[path.partition("/resolve/")[2].partition("/")[2]]
        return self._answer(content, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    def do_GET(self):
        content, name = self.do_HEAD(), self.path.partition("/resolve/")[2].partition("/")[2]
        if name.endswith(".safetensors"):
            self._hub.is_asked_for_weights.set()
            self._hub.is_open.wait()
        self._hub.sent[name] += 1
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def _tree_entry(name, content):
    in_git = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    entry = {"type": "file", "path": name, "size": len(content), "oid": in_git}
    return entry | ({"lfs": large} if name.endswith(".safetensors") else {})


@contextlib.contextmanager
def serving(folder, commit=COMMIT):
    """Yields a function that downloads the folder's files."""
    with contextlib.closing(Hub(folder, commit)) as hub:
        yield hub.download


def into_cache(folder, snapshot):
    """Lays the files out as the client's cache does."""
    snapshot.mkdir(parents=True)
    (snapshot.parent.parent / "blobs").mkdir()
    for path in folder.iterdir():
        blob = f"../../blobs/{hashlib.sha256(path.read_bytes()).hexdigest()}"
        (snapshot / blob).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(blob)
    return snapshot
