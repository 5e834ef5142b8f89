"""Servers on loopback that a test starts: a stand-in for the Hugging Face hub's data sets, and a chat endpoint."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


@contextmanager
def serving(answer):
    """`answer` takes a path, the query, the headers and the body, and gives a status and bytes or JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = answer(unquote(url.path), parse_qs(url.query), self.headers, body)
            is_file = isinstance(content, bytes)
            content = content if is_file else json.dumps(content).encode()
            tag = hashlib.sha1(content).hexdigest()
            if is_file and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                status, content = 206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1]
            self.send_response(status)
            self.send_header("Content-Type", "application/octet-stream" if is_file else "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", tag)
            self.send_header("X-Repo-Commit", "0" * 40)
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound" if "/sums" in url.path else "RepoNotFound")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def hub_with(folder):
    """Serves the folder as the data set `owner/sums`, by the routes that huggingface_hub calls."""

    def entry(path):
        name = path.relative_to(folder).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40}
        return {
            "type": "file",
            "path": name,
            "size": path.stat().st_size,
            "oid": hashlib.sha1(path.read_bytes()).hexdigest(),
        }

    def answer(path, query, _, body):
        if re.fullmatch(r"/api/datasets/owner/sums(/revision/\w+)?", path):
            return 200, {"id": "owner/sums", "sha": "0" * 40}
        if (found := re.fullmatch(r"/api/datasets/owner/sums/tree/\w+/?(.*)", path)) and (folder / found[1]).is_dir():
            pattern = "**/*" if query.get("recursive", [""])[0].lower() == "true" else "*"
            return 200, [entry(it) for it in sorted((folder / found[1]).glob(pattern))]
        if re.fullmatch(r"/api/datasets/owner/sums/paths-info/\w+", path):
            return 200, [entry(folder / it) for it in parse_qs(body.decode())["paths"] if (folder / it).exists()]
        if (found := re.fullmatch(r"/datasets/owner/sums/resolve/\w+/(.*)", path)) and (folder / found[1]).is_file():
            return 200, (folder / found[1]).read_bytes()
        return 404, {"error": "not found"}

    return serving(answer)


def chat_endpoint(reply, requests):
    """`reply` gives the text for a question, or an HTTP status."""

    def answer(path, _, headers, body):
        request = json.loads(body)
        requests.append(request | {"path": path, "authorization": headers["Authorization"]})
        text = reply(request["messages"][0]["content"])
        if isinstance(text, int):
            return text, {"error": {"message": "refused"}}
        return 200, {"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}

    return serving(answer)
