"""The way from a run to the test's own PostgreSQL, which can be cut at a chosen message."""

import re
import select
import socket
import threading
from contextlib import suppress

from benchmarks.harness.postgres import LOOPBACK

_WRITE = re.compile(rb"INSERT INTO|FROM STDIN")


class Cable:
    def __init__(self, server_port):
        self._server_port, self._listener = server_port, socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        self.messages = self.commits = 0
        self.meets = lambda commits_a_write: None
        """Says of each message whether the line is cut "before" or "after" the server has it."""

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        address = LOOPBACK, self._server_port
        with client, socket.create_connection(address) as server, suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            has_written = False
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(1 << 16)):
                    return
                if sender is server:
                    client.sendall(data)
                    continue
                cut = self.meets(is_commit := has_written and b"COMMIT\0" in data)
                has_written = not is_commit and (has_written or bool(_WRITE.search(data)))
                self.messages, self.commits = self.messages + 1, self.commits + is_commit
                if cut != "before":
                    server.sendall(data)
                if cut == "after":
                    server.recv(1 << 16)  # It has done the work, and the run never hears so.
                if cut:
                    return
