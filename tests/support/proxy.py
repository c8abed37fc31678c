"""A loopback TCP proxy that delays, drops and cuts."""

import socket
import threading
import time
from contextlib import suppress

from tests.support.servers import HOST, free_port


class Proxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        #: Seconds added to each request, and so to each round trip.
        self.delay = 0
        #: Cleared, they hold back all that goes in one direction.
        self.requests_flow = threading.Event()
        self.replies_flow = threading.Event()
        self.requests_flow.set()
        self.replies_flow.set()
        self.requests = 0
        self._drop_reply_to = None
        self._sockets = set()
        self._listener = socket.create_server((HOST, self.port), backlog=512)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._close(self._listener)
        self.cut()
        self.requests_flow.set()
        self.replies_flow.set()

    def cut(self):
        for connection in list(self._sockets):
            self._close(connection)

    def drop_reply_to(self, fragment):
        """Let the next request with these bytes through, and hang up on its answer."""
        self._drop_reply_to = fragment

    @property
    def dropped(self):
        return self._drop_reply_to is None

    def _close(self, connection):
        self._sockets.discard(connection)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection((HOST, self.target_port))
                except OSError:
                    client.close()
                    continue
                doomed = threading.Event()
                # Before any pump runs, as one that ends at once closes both.
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= {client, server}
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(
                        target=self._pump, args=(*ends, doomed), daemon=True
                    ).start()

    def _pump(self, source, sink, is_request, doomed):
        with suppress(OSError):
            while data := source.recv(65536):
                (self.requests_flow if is_request else self.replies_flow).wait()
                if is_request:
                    self.requests += 1
                    if self.delay:
                        time.sleep(self.delay)
                    if self._drop_reply_to is not None and self._drop_reply_to in data:
                        self._drop_reply_to = None
                        doomed.set()
                elif doomed.is_set():
                    break
                sink.sendall(data)
        (self.requests_flow if is_request else self.replies_flow).wait()
        self._close(source)
        self._close(sink)
