"""A TCP relay on loopback that simulates a clinic's uplink. It can cut, throttle or record."""

import socket
import socketserver
import threading
from contextlib import suppress
from time import sleep


class Uplink(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close = True, False

    def __init__(self, endpoint):
        self.target = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        self.cut = False
        self.bytes_per_s = None
        self.recorded = None
        """Set to a bytearray to keep all that passes."""
        self._one_at_a_time = threading.Lock()
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with suppress(OSError), socket.create_connection(self.target) as far:
            threading.Thread(target=self._pump, args=(far, request, False), daemon=True).start()
            self._pump(request, far, True)

    def _pump(self, source, sink, upwards):
        with suppress(OSError):
            while (data := source.recv(2**15)) and not self.cut:
                if upwards and (rate := self.bytes_per_s):
                    with self._one_at_a_time:
                        sleep(len(data) / rate)
                if self.recorded is not None:
                    self.recorded += data
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
