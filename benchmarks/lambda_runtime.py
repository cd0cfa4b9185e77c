"""Run a built function under awslambdaric, AWS's runtime client, with a loopback Runtime API."""

import json
import os
import platform
import queue
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from uuid import uuid4

from uv import find_uv_bin

from pandfog_infra import function_code
from pandfog_infra.functions import FUNCTIONS
from pandfog_infra.loopback.poller import poll

THIS_MACHINE = f"{platform.machine()}-manylinux_2_28"
CLIENT = "awslambdaric"
HANDLER_CHILD = f"{__name__}:serve_queue"


def build(folder, names, sites):
    """Build each function for this CPU and install the runtime client, each in its own folder."""
    for name in names:
        function_code.build(FUNCTIONS[name], folder / name, sites, platform=THIS_MACHINE)
    target = ["--target", folder / CLIENT, "--python", sys.executable, "--compile-bytecode"]
    subprocess.run([find_uv_bin(), "--quiet", "pip", "install", *target, CLIENT], check=True)


class Runtime:
    """One copy of a function. As in Lambda, it starts on its first event and after it dies."""

    def __init__(self, folder, name, variables, output=None):
        self._folder, self._function = folder, FUNCTIONS[name]
        self._variables, self._output = variables, output
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.process.kill()
            self.process.wait()
            self._events.put(None)
            self._server.shutdown()
            self._server.server_close()
            self.process = None

    def __call__(self, event, context=None):
        if not self.process:
            self._listen()
            self._start()
        self._events.put(event)
        while self.process.poll() is None:
            try:
                outcome, body = self._answers.get(timeout=0.2)
            except queue.Empty:
                continue
            if outcome != "response":
                raise RuntimeError(body)
            return body
        self.__exit__()
        raise RuntimeError("the runtime died")

    def _start(self):
        """Start the client without site-packages, so that only the bundle supplies libraries."""
        task = self._folder / self._function.name
        lambda_variables = {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{self._server.server_port}",
            "AWS_LAMBDA_FUNCTION_NAME": self._function.name,
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(self._function.memory_mb),
            "LAMBDA_TASK_ROOT": str(task),
            "PYTHONPATH": str(self._folder / CLIENT),
        }
        command = [sys.executable, "-S", "-B", "-m", CLIENT, self._function.handler]
        self.process = subprocess.Popen(
            command, cwd=task, env=self._variables | lambda_variables, stdout=self._output
        )

    def _listen(self):
        events, answers = self._events, self._answers = queue.Queue(), queue.Queue()
        timeout_s = self._function.timeout_s

        class Api(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                if (event := events.get()) is not None:
                    deadline_ms = round(1000 * (time.time() + timeout_s))
                    headers = {
                        "Aws-Request-Id": uuid4(),
                        "Deadline-Ms": deadline_ms,
                        "Invoked-Function-Arn": "arn",
                    }
                    self.reply(
                        200,
                        event,
                        {f"Lambda-Runtime-{name}": value for name, value in headers.items()},
                    )

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply(202, {}, {})
                answers.put((self.path.rpartition("/")[2], body))

            def reply(self, status, body, headers):
                content = json.dumps(body).encode()
                self.send_response(status)
                headers = headers | {
                    "Content-Type": "application/json",
                    "Content-Length": len(content),
                }
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Api)
        self._server.handle_error = lambda *_: None
        Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()


def serve_queue(folder, name, queue_url):
    """Run a function on a queue, as a child of the loopback stack. Print each call's duration."""
    with Runtime(Path(folder), name, dict(os.environ)) as runtime:

        def timed(event, context):
            began, cold = time.time(), not runtime.process
            try:
                return runtime(event)
            finally:
                took_s = time.time() - began
                report = {"message": "REPORT", "at": began, "duration_s": took_s, "cold": cold}
                print(json.dumps(report))

        poll(name, queue_url, timed)
