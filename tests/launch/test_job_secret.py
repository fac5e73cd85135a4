"""Horovod's servers, as `distamp setup` builds them, take nothing from a sender who lacks the job's secret."""

import contextlib
import http.client
import pickle
import socket
from pathlib import Path
from unittest import mock

import pytest
from horovod.runner.common.util import codec, network, secret
from horovod.runner.elastic.rendezvous import create_rendezvous_handler
from horovod.runner.http.http_client import put_data_into_kvstore, read_data_from_kvstore
from horovod.runner.http.http_server import KVStoreServer, RendezvousHandler, RendezvousServer

LOOPBACK = "127.0.0.1"


class Marker:
    """Leaves a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture(autouse=True)
def new_job(monkeypatch):
    monkeypatch.setenv(secret.HOROVOD_SECRET_KEY, "")


@pytest.fixture
def driver():
    return mock.Mock()


@pytest.fixture(params=["gloo", "elastic", "function"])
def port(request, driver):
    if request.param == "function":
        store = KVStoreServer(verbose=0)
        yield store.start_server(LOOPBACK)
        store.shutdown_server()
    else:
        server = RendezvousServer()
        yield server.start(
            create_rendezvous_handler(driver) if request.param == "elastic" else RendezvousHandler, LOOPBACK
        )
        server.stop()


def status_of(port, method, path, body, headers):
    with contextlib.closing(http.client.HTTPConnection(LOOPBACK, port, timeout=10)) as connection:
        connection.request(method, path, body, headers)
        return connection.getresponse().status


def test_a_request_without_the_secret_changes_nothing(port, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{LOOPBACK}:{port}/unused")
    monkeypatch.setenv("no_proxy", "")
    put_data_into_kvstore(LOOPBACK, port, "scope", "key", "ours")
    body = codec.dumps_base64(Marker(tmp_path / "unpickled"), to_ascii=False)
    for headers in [{}, *({"Horovod-Secret": wrong} for wrong in ("", "é", "0" * 64, secret.job_key()[:-1]))]:
        for path in ("/scope/key", "/worker_addresses/localhost:0", "/rank_and_size/localhost:0"):
            assert status_of(port, "PUT", path, body, headers) == 403
            assert {status_of(port, method, path, None, headers) for method in ("GET", "HEAD", "DELETE")} == {403}
    assert not (tmp_path / "unpickled").exists() and not driver.mock_calls
    assert read_data_from_kvstore(LOOPBACK, port, "scope", "key") == "ours"


def test_a_service_unpickles_only_what_the_secret_has_signed(tmp_path):
    service = network.BasicService("test", secret.job_key(), "lo")
    try:
        for name, key in {"stranger": secret.make_secret_key(), "worker": secret.job_key()}.items():
            with socket.create_connection((LOOPBACK, service.get_port())) as peer, peer.makefile("rwb") as stream:
                network.Wire(key).write(Marker(tmp_path / name), stream)
                stream.read()
    finally:
        service.shutdown()
    assert [path.name for path in tmp_path.iterdir()] == ["worker"]


def test_each_job_has_its_own_secret_and_no_pickle_holds_it(monkeypatch):
    key = secret.job_key()
    assert len(key) == 64 and key not in pickle.dumps(key) and pickle.loads(pickle.dumps(key)) == key
    monkeypatch.delenv(secret.HOROVOD_SECRET_KEY)
    assert secret.job_key() != key
