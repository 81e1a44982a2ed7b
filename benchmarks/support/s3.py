"""A real S3 server on loopback, which can hold an upload or go away. It needs the packages of requirements/s3.txt."""

import os
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import fsspec.config


class Server:
    """It is steered by files in `folder`, so any process can do that."""

    def __init__(self, folder):
        self.port, self.away, self.hold, self.held = (Path(folder, name) for name in ("port", "away", "hold", "held"))

    def serve(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        moto = DomainDispatcherApplication(create_backend_app)

        def application(request, respond):
            if (
                self.hold.exists()
                and request["REQUEST_METHOD"] == "PUT"
                and self.hold.read_text() in request["PATH_INFO"]
            ):
                self.held.touch()
                while self.hold.exists():
                    time.sleep(0.02)
                respond("500 Cut off", [])
                return []
            return moto(request, respond)

        port = 0
        while True:
            server = make_server("127.0.0.1", port, application, threaded=True)
            self.port.write_text(str(port := server.port))
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            while not self.away.exists():
                time.sleep(0.02)
            server.shutdown()
            server.server_close()
            while self.away.exists():
                time.sleep(0.02)


@contextmanager
def s3_server():
    """In the block, `s3://bucket` is on that server, and no client looks anywhere else for keys."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        settings = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, __file__, folder]
        process = subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.DEVNULL)
        try:
            while not (server.port.exists() and server.port.read_text()):
                assert process.poll() is None, "The S3 server did not start."
                time.sleep(0.05)
            endpoint = f"http://127.0.0.1:{server.port.read_text()}"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()
            # The client's own retries are off, so that ours are what is tested.
            client = {"endpoint_url": endpoint, "config_kwargs": {"retries": {"max_attempts": 0}}}
            with patch.dict(os.environ, settings, AWS_ENDPOINT_URL=endpoint), patch.dict(fsspec.config.conf, s3=client):
                yield server
        finally:
            process.kill()
            process.wait()


if __name__ == "__main__":
    Server(sys.argv[1]).serve()
