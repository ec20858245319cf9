"""An in-memory emulator of the Cloud Storage JSON API on loopback, with generations and their preconditions."""

import base64
import itertools
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c
import pytest

BUCKET_NAME = "bucket"
TIMESTAMP = "2026-01-01T00:00:00.000Z"
OBJECT_URL_PATTERN = re.compile(rf"(/download|/upload)?/storage/v1/b/{BUCKET_NAME}(/o(?:/(.+))?)?/?")


class Bucket:
    """The objects of one bucket as `{name: (generation, content)}`, and the requests that were not understood."""

    def __init__(self):
        self.objects = {}
        self.unsupported_requests = []
        self.lock = threading.Lock()
        self._generations = itertools.count(1)
        self._upload_sessions = []

    def handle_request(self, method, url, headers, body):
        """Returns `(status, content)` or `(status, content, headers)`, where `content` is bytes or JSON."""
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        if parts.path == "/batch/storage/v1":
            return self._delete_batch(body)
        match = OBJECT_URL_PATTERN.fullmatch(parts.path)
        if not match:
            self.unsupported_requests.append(f"{method} {url}")
            return make_error(400)
        prefix, object_path, name = match.groups()
        if not object_path:
            return 200, {"kind": "storage#bucket", "name": BUCKET_NAME}
        if prefix == "/upload":
            return self._upload(query, headers, body)
        if not name:
            return 200, self._list_objects(query)

        source_name, _, destination_name = map(unquote, name.partition("/moveTo/o/"))
        if source_name not in self.objects:
            return make_error(404)
        generation, content = self.objects[source_name]
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return make_error(412)
        if int(query.get("ifGenerationNotMatch", 0)) == generation:
            return 304, b""
        if destination_name:
            del self.objects[source_name]
            return self._write_object(destination_name, content, {})
        if method == "DELETE":
            del self.objects[source_name]
            return 204, b""
        if query.get("alt") == "media":
            return read_byte_range(content, headers.get("Range"), generation)
        return 200, self._describe_object(source_name)

    def _upload(self, query, headers, body):
        if "upload_id" in query:
            name, content = self._upload_sessions[int(query["upload_id"])]
            content += body
            if headers["Content-Range"].endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
            return self._write_object(name, bytes(content), {})
        if query["uploadType"] == "resumable":
            self._upload_sessions.append((query.get("name") or json.loads(body)["name"], bytearray()))
            url = f"http://{headers['Host']}/upload/storage/v1/b/{BUCKET_NAME}/o"
            return 200, b"", {"Location": f"{url}?upload_id={len(self._upload_sessions) - 1}"}
        if query["uploadType"] == "media":
            return self._write_object(query["name"], body, query)
        _, metadata_part, content_part, _ = re.split(
            rb"\r?\n--" + re.escape(headers.get_boundary().encode()), b"\n" + body
        )
        metadata, content = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in (metadata_part, content_part))
        return self._write_object(json.loads(metadata)["name"], content, query)

    def _write_object(self, name, content, query):
        generation, _ = self.objects.get(name, (0, b""))
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return make_error(412)
        self.objects[name] = (next(self._generations), content)
        return 200, self._describe_object(name)

    def _delete_batch(self, body):
        names = re.findall(rf"DELETE /storage/v1/b/{BUCKET_NAME}/o/(\S+)", body.decode())
        statuses = ["204 No Content" if self.objects.pop(unquote(name), None) else "404 Not Found" for name in names]
        content = "".join(f"--batch\r\n\r\nHTTP/1.1 {status}\r\n\r\n" for status in statuses) + "--batch--"
        return 200, content.encode(), {"Content-Type": "multipart/mixed; boundary=batch"}

    def _list_objects(self, query):
        prefix = query.get("prefix", "")
        items = []
        prefixes = set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get("endOffset", "\U0010ffff"):
                component, separator, _ = name.removeprefix(prefix).partition("/")
                if separator and query.get("delimiter"):
                    prefixes.add(f"{prefix}{component}/")
                else:
                    items.append(self._describe_object(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def _describe_object(self, name):
        generation, content = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": BUCKET_NAME,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            "timeCreated": TIMESTAMP,
            "updated": TIMESTAMP,
        }


def make_error(status):
    return status, {"error": {"code": status, "message": f"status {status}"}}


def read_byte_range(content, range_header, generation):
    headers = {"x-goog-generation": str(generation), "x-goog-metageneration": "1"}
    if not range_header:
        return 200, content, headers
    first, last = range_header.removeprefix("bytes=").split("-")
    start = int(first) if first else max(len(content) - int(last), 0)
    if start >= len(content):
        return make_error(416)
    selected = content[start : int(last) + 1 if first and last else None]
    return 206, selected, headers | {"Content-Range": f"bytes {start}-{start + len(selected) - 1}/{len(content)}"}


class RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.bucket.lock:
            status, content, *extra = self.server.bucket.handle_request(self.command, self.path, self.headers, body)
        headers = extra[0] if extra else {}
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
            headers["Content-Type"] = "application/json"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients cancel speculative requests.
            super().handle_error(request, client_address)


@pytest.fixture
def bucket(monkeypatch):
    """The emulated `gs://bucket`. Each client's endpoint is the emulator, and none searches for credentials."""
    pytest.importorskip("gcsfs")
    with Server(("127.0.0.1", 0), RequestHandler) as server:
        server.bucket = Bucket()
        address = f"127.0.0.1:{server.server_port}"
        environment = {
            "STORAGE_EMULATOR_HOST": f"http://{address}",  # gcsfs and google-cloud-storage
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # This feature would open a gRPC channel.
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{address}",  # ArrayRecord
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",  # TensorStore
            "no_proxy": "127.0.0.1",
            # A request for the metadata server would arrive at the emulator, and fail the test.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), address),
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.bucket
        server.shutdown()
    assert server.bucket.unsupported_requests == []
