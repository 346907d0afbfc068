"""A real nginx before a service, on a free loopback port."""

import re
import socket
from pathlib import Path

from tests.support.programs import find_program
from tests.support.servers import Server, make_certificate

MANUAL = Path(__file__).parents[2] / "docs" / "deploying.md"


class Nginx(Server):
    """With the manual's configuration, and so with TLS and under a prefix."""

    def __init__(self, service_url):
        self.service_url = service_url

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}/normlab"

    def server_block(self):
        self.certificate, _ = make_certificate(self.folder)
        return (
            re.search(r"```nginx\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
            .replace("listen 443", f"listen 127.0.0.1:{self.port}")
            .replace("/etc/ssl/lab", str(self.folder))
            .replace("http://127.0.0.1:8000", self.service_url)
        )

    def prepare(self):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        # As one process it stays the test's user, who also owns the service.
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; error_log stderr; events {}\n"
            f"http {{ access_log off; {temporary}\n{self.server_block()} }}"
        )

    def command(self):
        program = find_program("nginx", package="nginx-light", folders=["/usr/sbin"])
        return [program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class BareNginx(Nginx):
    """With nothing but `proxy_pass`, so it sends no header of its own."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def server_block(self):
        return f"server {{ listen 127.0.0.1:{self.port}; location / {{ proxy_pass {self.service_url}; }} }}"
