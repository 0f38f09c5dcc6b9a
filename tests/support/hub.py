"""A stand-in for the Hub on loopback, from which its real client downloads."""

import contextlib
import hashlib
import http.server
import threading

import huggingface_hub

COMMIT = "ab" * 20
REPO = "org/name"


@contextlib.contextmanager
def serving(folder, commit=COMMIT):
    """Yields a function that downloads the folder's files, as `hf download` does."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = (folder / self.path.partition("/resolve/")[2].partition("/")[2]).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    def download(names=None, **where):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in names or sorted(path.name for path in folder.iterdir()):
            huggingface_hub.hf_hub_download(REPO, name, endpoint=endpoint, token=False, **where)
        return where.get("local_dir") or where["cache_dir"] / "models--org--name" / "snapshots" / commit

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield download
        finally:
            server.shutdown()


def into_cache(folder, snapshot):
    """Lays the files out as the client's cache does."""
    snapshot.mkdir(parents=True)
    (snapshot.parent.parent / "blobs").mkdir()
    for path in folder.iterdir():
        blob = f"../../blobs/{hashlib.sha256(path.read_bytes()).hexdigest()}"
        (snapshot / blob).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(blob)
    return snapshot
