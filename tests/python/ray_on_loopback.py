"""Loaded by Ray's workers in the tests. Each Serve replica opens a gRPC port on every interface,
which no setting changes; this moves it to loopback."""

from ray._common import tls_utils

add_port = tls_utils.add_port_to_grpc_server


def add_loopback_port(server, address):
    return add_port(server, address.replace("[::]", "127.0.0.1"))


tls_utils.add_port_to_grpc_server = add_loopback_port
