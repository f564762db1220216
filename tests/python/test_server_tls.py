"""HTTPS, with certificates that are made for the test."""

import argparse
import contextlib
import http.client
import json
import shutil
import socket
import ssl
import subprocess
import time

import pytest
from running import one_line_error
from serving import CHAT, HELLO, PATIENCE, ROOMY, Client, conversing, serve

from octavo._cli.tls import add_tls_flags, tls_context

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="it needs the openssl command")
IDENTITY = ("--ssl-certfile", "server.crt", "--ssl-keyfile", "server.key")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    commands = [
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        for name in ("server", "client")
    ]
    for command in [*commands, "pkey -in server.key -aes256 -passout pass:word -out locked.key"]:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    both = [(folder / name).read_text() for name in ("server.key", "server.crt")]
    (folder / "both.pem").write_text("".join(both), newline="\r\n")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


class SecureClient(Client):
    def __init__(self, server, identity=None):
        super().__init__(server.port)
        self.tls = ssl.create_default_context(cafile="server.crt")
        if identity:
            self.tls.load_cert_chain(f"{identity}.crt", f"{identity}.key")

    def connect(self):
        return http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=PATIENCE, context=self.tls
        )


def test_https_streams_with_the_chosen_ciphers_and_plain_http_fails(tiny_model):
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    with serve(tiny_model, "--ssl-certfile", "both.pem", "--ssl-ciphers", cipher) as server:
        server.logged("listening on https://")
        with pytest.raises((OSError, http.client.HTTPException)):
            server.fetch("/health")
        client = SecureClient(server)
        assert client.ask(CHAT, conversing(CHAT, stream=True))[-1]["choices"][0]["finish_reason"]
        client.tls.maximum_version = ssl.TLSVersion.TLSv1_2
        with contextlib.closing(client.start("/health")) as connection:
            assert connection.sock.cipher()[0] == cipher


def test_only_a_client_with_a_trusted_certificate_gets_in(tiny_model):
    flags = ("--ssl-ca-certs", "client.crt", "--ssl-cert-reqs", 2)
    with serve(tiny_model, *IDENTITY, *flags) as server:
        for identity in (None, "server"):
            with pytest.raises(OSError):
                SecureClient(server, identity).fetch("/health")
        assert SecureClient(server, "client").fetch("/health")[0] == 200


def test_shutdown_waits_for_a_slow_reader_and_drops_a_stopped_one(tiny_model):
    wordy = {"messages": HELLO, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with serve(tiny_model, *ROOMY, *IDENTITY, "--client-timeout", 2) as server:
        client = SecureClient(server)
        with contextlib.closing(
            client.start(CHAT, wordy | {"n": 64, "max_tokens": 200})
        ) as stopped:
            stopped.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            server.logged(f"POST {CHAT} disconnected")
        with contextlib.closing(client.start(CHAT, wordy | {"n": 32, "max_tokens": 200})) as slow:
            slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            response, data = slow.getresponse(), bytearray()
            server.process.terminate()
            while piece := response.read(2**16):
                data += piece
                time.sleep(0.01)
        assert len(json.loads(data)["choices"]) == 32
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("certfile absent.crt keyfile server.key", ["--ssl-certfile absent.crt", "No such file"]),
        ("certfile server.crt keyfile absent.key", ["--ssl-keyfile absent.key", "No such file"]),
        ("certfile server.key keyfile server.crt", ["--ssl-certfile server.key", "no certificate"]),
        ("certfile server.crt keyfile client.key", ["--ssl-keyfile client.key", "MISMATCH"]),
        ("certfile server.crt keyfile locked.key", ["--ssl-keyfile locked.key", "encrypted"]),
        ("certfile server.crt", ["--ssl-certfile server.crt", "no usable key"]),
        ("certfile both.pem ca-certs client.key", ["--ssl-ca-certs client.key"]),
        ("certfile both.pem ciphers nonsense", ["--ssl-ciphers nonsense"]),
        ("certfile both.pem cert-reqs 2", ["needs --ssl-ca-certs"]),
        ("keyfile server.key", ["need --ssl-certfile"]),
    ],
)
def test_a_bad_file_is_named_with_its_flag(flags, words):
    parser, parts = argparse.ArgumentParser(), flags.split()
    add_tls_flags(parser)
    pairs = zip(parts[::2], parts[1::2], strict=True)
    args = parser.parse_args([f"--ssl-{name}={value}" for name, value in pairs])
    with one_line_error((ValueError, OSError), *words):
        tls_context(args)
