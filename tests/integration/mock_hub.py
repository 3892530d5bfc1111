"""A Hugging Face Hub on loopback, which answers the calls that huggingface_hub makes to download."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "owner/name"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.heads, self.downloads = {}, {}, []

    @property
    def main(self):
        return self.heads[NAME]

    def push(self, folder, name=NAME):
        commit = self.heads[name] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return commit


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        if not (name := next((name for name in hub.heads if name in path), None)):
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        action, revision, file = [*path.partition(name)[2].split("/", 3)[1:], "", "", ""][:3]
        commit = hub.heads[name] if revision in ("", "main") else revision
        if commit not in hub.commits:
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if action == "resolve" and file in files:
            if self.command == "GET":
                hub.downloads.append((commit, file))
            return self._send(200, headers | {"ETag": hashlib.sha1(files[file]).hexdigest()}, files[file])
        if file:
            return self._send(404, headers | {"X-Error-Code": "EntryNotFound"})
        tree = [
            {"type": "file", "path": each, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for each, data in files.items()
        ]
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        return self._send(200, {}, json.dumps(tree if action == "tree" else info).encode())

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
