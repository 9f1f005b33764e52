"""moto's S3 server on loopback, which notes what it is asked and can be made to fail."""

import logging
import socket
import threading
from urllib.parse import unquote

import pytest

KEY_ID, SECRET = "AKIAOFTHETESTS", "secret/of+the-tests"


class S3:
    def __init__(self):
        import botocore.session
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._app = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.requests = []  # method, path and query
        self.fault = lambda method, path, query: None  # or "drop", or an HTTP status
        self.client = botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
        )  # fmt: skip
        self.client.create_bucket(Bucket="corpus")

    def _serve(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"], unquote(environ["QUERY_STRING"])
        self.requests.append(request)
        if isinstance(fault := self.fault(*request), int):
            start_response(f"{fault} Fault", [("Content-Length", "0")])
            return
        body = b"".join(self._app(environ, start_response))
        yield body[: len(body) // 2] if fault else body
        if fault:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    def put(self, key, content):
        self.client.put_object(Bucket="corpus", Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket="corpus", Key=key)["Body"].read()

    def fetched(self):
        """The keys of the objects that were downloaded since the last call."""
        paths = [path for method, path, query in self.requests if method == "GET" and not query]
        self.requests.clear()
        return sorted(path.removeprefix("/corpus/") for path in paths)

    def close(self):
        from moto.s3.models import s3_backends

        self._server.shutdown()
        self._server.server_close()
        s3_backends.reset()


@pytest.fixture
def s3(monkeypatch):
    """It has the empty bucket `corpus`, and lists three objects a page."""
    for name, value in {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "MOTO_S3_DEFAULT_MAX_KEYS": "3",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    server = S3()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    yield server
    server.close()
