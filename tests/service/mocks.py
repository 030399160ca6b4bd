"""The servers that the service and its clients are pointed at, all on loopback."""

import functools
import http.server
import os
import queue
import select
import socket
import ssl
import subprocess
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

HOME = os.environ["KEIKI_HOME"]


class Handler(http.server.BaseHTTPRequestHandler):
    def body(self):
        return self.rfile.read(int(self.headers.get("content-length", 0)))

    def log_message(self, *_):
        pass


def serve(handler, listener=None):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    if listener:
        server.socket = listener(server.socket)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def serve_tls(handler):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(f"{HOME}/cert.pem", f"{HOME}/key.pem")
    return serve(handler, lambda it: tls.wrap_socket(it, server_side=True))


def collector():
    """The spans that arrive at the listener which is this process's standard input."""
    spans = queue.Queue()

    class Collector(Handler):
        def do_POST(self):
            for resource in ExportTraceServiceRequest.FromString(self.body()).resource_spans:
                for span in resource.scope_spans[0].spans:
                    spans.put(span)
            self.send_response(200)
            self.end_headers()

    serve(Collector, lambda _: socket.socket(fileno=os.dup(0)))
    return spans


def git_server(root, seen, is_private=False):
    """Serves the repositories in `root` as a.test, and adds each Authorization header to `seen`."""

    class Git(Handler):
        def do_GET(self):
            seen.append(self.headers["authorization"])
            if is_private and not self.headers["authorization"]:
                self.wfile.write(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="git"\r\n\r\n')
                return
            path, _, query = self.path.partition("?")
            env = {"GIT_PROJECT_ROOT": root, "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
            env |= {"QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"CONTENT_TYPE": self.headers.get("content-type", ""), "PATH": os.defpath}
            answer = subprocess.check_output(["git", "http-backend"], input=self.body(), env=env)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

        do_POST = do_GET

        def finish(self):
            super().finish()
            self.request.unwrap()

    return serve_tls(Git)


def file_server(root):
    """Serves the files in `root` as a.test."""

    class Files(Handler, http.server.SimpleHTTPRequestHandler):
        pass

    return serve_tls(functools.partial(Files, directory=root))


def wildcard(port, seen):
    """A proxy that leads every name to `port`, as wildcard DNS would, and adds it to `seen`."""

    class Tunnel(Handler):
        def do_CONNECT(self):
            seen.add(self.path)
            with socket.create_connection(("127.0.0.1", port)) as server:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {server: self.request, self.request: server}
                while True:
                    source = select.select(list(other), [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)

    return f"http://127.0.0.1:{serve(Tunnel)}"
