"""What a forked worker would share with its parent and its siblings must not make a batch wrong."""

import http.server
import socket
import threading

import numpy as np
import pytest
import torch
from processes import in_child

from fastai_memsafe import SafeDataLoader, SafeDL

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def echo(connection):
    while question := connection.recv(8):
        connection.sendall(question)


@pytest.fixture
def server():
    def accept():
        while True:
            try:
                threading.Thread(target=echo, args=listener.accept()[:1], daemon=True).start()
            except OSError:
                return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)


class Remote:
    def __init__(self, connection):
        self.connection = connection

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.connection.sendall(index.to_bytes(8, "big"))
        return int.from_bytes(self.connection.recv(8), "big")


class Hidden:
    """Holds only the descriptor, as a database driver in C does."""

    def __init__(self, descriptor):
        self.descriptor = descriptor

    def sendall(self, message):
        with socket.socket(fileno=socket.dup(self.descriptor)) as connection:
            connection.sendall(message)

    def recv(self, size):
        with socket.socket(fileno=socket.dup(self.descriptor)) as connection:
            return connection.recv(size)


@pytest.mark.parametrize("kind", ["pair", "hidden"])
def test_a_shared_connection_gives_every_item_its_own_answer(kind, server):
    near, far = socket.socketpair()
    threading.Thread(target=echo, args=[far], daemon=True).start()
    with near, socket.create_connection(server) as connection:
        dl = SafeDL(Remote(near if kind == "pair" else Hidden(connection.fileno())), 4, num_workers=2)
        with pytest.warns(UserWarning, match="Open one for each worker in worker_init_fn") as caught:
            assert torch.cat(list(dl)).tolist() == list(range(40))
    assert sum("connection" in str(warning.message) for warning in caught) == 1


def test_a_connection_for_each_worker_is_the_fix(server):
    def reconnect(_):
        dataset.connection.sendall(b"goodbye!")
        dataset.connection.close()
        dataset.connection = socket.create_connection(server)

    with socket.create_connection(server) as connection:
        dataset = Remote(connection)
        assert torch.cat(list(SafeDataLoader(dataset, 4, num_workers=2, worker_init_fn=reconnect))).tolist() == [
            *range(40)
        ]
        assert dataset[7] == 7


def test_a_pool_of_connections_opens_its_own():
    requests = pytest.importorskip("requests")

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(self.path)}\r\n\r\n{self.path}".encode())

    def run():
        server, session = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler), requests.Session()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session.trust_env = False

        def fetch(index):
            return int(session.get(f"http://127.0.0.1:{server.server_port}/{index}").text[1:])

        return fetch(3), torch.cat(list(SafeDL(range(20), 4, num_workers=2, after_item=fetch))).tolist()

    assert in_child(run) == (3, list(range(20)))


@pytest.mark.slow
def test_a_generator_that_is_made_at_the_first_item_does_not_repeat():
    class Late:
        rng = None

        def __len__(self):
            return 32

        def __getitem__(self, index):
            self.rng = self.rng or np.random.default_rng(42)
            return self.rng.random()

    def draws(workers):
        dl = SafeDL(Late(), 4, num_workers=workers, seed=0)
        return [value for _ in range(3) for batch in dl for value in batch.tolist()]

    assert draws(2) == draws(0) and len(set(draws(2))) == 96
