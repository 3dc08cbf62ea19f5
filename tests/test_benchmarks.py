"""The published data's splits, and downloads from a loopback server."""

import gzip
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support import requires_benchmark

import common
import increprotonet
from common import UserError

CONTENT = gzip.compress(bytes([7, 8, 9]))
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"
CACHED_PATH = Path("cache/labels.gz")


@pytest.fixture
def server(monkeypatch):
    """Each request gets the next (status, Content-Length, body) of `server.responses`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, length, body = server.responses.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("PLAINCL_DATA", "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.responses = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def download_labels(server, checksum=""):
    def read_labels(path):
        return list(gzip.decompress(path.read_bytes()))

    url = f"http://127.0.0.1:{server.server_port}/labels.gz"
    return common.download_file("labels.gz", url, read_labels, checksum)


def test_download_verifies_the_checksum_and_happens_once(server):
    server.responses = [(200, None, CONTENT)]
    assert download_labels(server, CHECKSUM) == download_labels(server, CHECKSUM) == [7, 8, 9]
    assert CACHED_PATH.read_bytes() == CONTENT


@pytest.mark.parametrize(
    "response, checksum, cause",
    [
        ((404, None, b""), "", "404"),
        ((200, len(CONTENT) + 9, CONTENT), "", "IncompleteRead"),
        ((200, None, b"<html>"), "", "Not a gzipped file"),
        ((200, None, gzip.compress(b"other")), CHECKSUM, "its md5 is not"),
    ],
    ids=["missing", "truncated", "unreadable", "wrong checksum"],
)
def test_failed_download_leaves_no_file_and_can_be_retried(server, response, checksum, cause):
    server.responses = [response, (200, None, CONTENT)]
    with pytest.raises(UserError, match=f"127.0.0.1.*{cause}.*retry, or save it as .*labels.gz"):
        download_labels(server, checksum)
    assert not list(Path("cache").glob("*"))
    assert download_labels(server, checksum) == [7, 8, 9]


def test_manually_saved_file_needs_no_download(server):
    CACHED_PATH.parent.mkdir()
    CACHED_PATH.write_bytes(gzip.compress(bytes([1, 2])))
    assert download_labels(server, CHECKSUM) == [1, 2]


def test_damaged_cached_file_is_named_and_kept_until_the_user_deletes_it(server):
    CACHED_PATH.parent.mkdir()
    CACHED_PATH.write_bytes(CONTENT[:-9])
    with pytest.raises(UserError, match="labels.gz is damaged.*delete it"):
        download_labels(server)
    assert CACHED_PATH.read_bytes() == CONTENT[:-9]
    CACHED_PATH.unlink()
    server.responses = [(200, None, CONTENT)]
    assert download_labels(server) == [7, 8, 9]


def count_examples(tasks):
    return [len(common.collect_examples(tasks, split)) for split in ("train", "dev", "test")]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data": "fewrel", "dev": True}, "examples/fewrel_dev.py"),
        ({"data": "asc", "shuffle": True}, "published orders"),
    ],
)
def test_benchmark_rejects_an_unsupported_flag(options, message):
    with pytest.raises(UserError, match=message):
        common.load_tasks(common.TextConfig(**options))


@requires_benchmark("cfre")
@pytest.mark.parametrize("shots", [2, 5, 10])
def test_fewrel_has_the_published_order_and_sizes(shots):
    tasks = common.load_tasks(common.TextConfig(data="fewrel", shots=shots), seed=1)
    assert "".join(task.name[-1] for task in tasks) == "76324051"
    assert [len(task.train) for task in tasks] == [1000] + [10 * shots] * 7
    assert [len(task.test) for task in tasks] == [1000] * 8
    assert [len(common.group_by_label(task.train)) for task in tasks] == [10] * 8
    if shots == 5:
        examples = common.collect_examples(tasks)
        [example] = {e for e in examples if e.text.startswith("farnsworth peak is")}
        assert [example.text[a:b] for a, b in example.entities] == ["oquirrh mountain", "utah"]


@requires_benchmark("banking77")
@pytest.mark.parametrize("dev, sizes", [(False, [10_003, 0, 3080]), (True, [9002, 1001, 3080])])
def test_banking77_has_seven_tasks_of_eleven_intents(dev, sizes):
    tasks = common.load_tasks(common.TextConfig(data="banking77", dev=dev))
    assert [len(common.group_by_label(task.train)) for task in tasks] == [11] * 7
    assert count_examples(tasks) == sizes


@requires_benchmark("asc")
def test_asc_has_nineteen_domains_of_aspect_examples():
    tasks = common.load_tasks(common.TextConfig(data="asc"), seed=1)
    assert [task.name for task in tasks[:2]] == ["CanonG3", "Computer"] and len(tasks) == 19
    assert count_examples(tasks) == [10_241, 879, 2_344]
    examples = common.collect_examples(tasks)
    assert sorted(common.group_by_label(examples)) == ["negative", "neutral", "positive"]
    assert {example.kind for example in examples} == {"aspect"}


@requires_benchmark("fewrel")
def test_increprotonet_splits_fewrel_into_disjoint_base_and_novel_relations():
    config = increprotonet.resolve_config(increprotonet.Config())
    (base, novel), validation = increprotonet.split_base_and_novel(config)
    assert count_examples([base]) == [29_700, 2_700, 5_400]
    labels = [set(common.group_by_label(split)) for split in (base.train, validation, novel.test)]
    assert list(map(len, labels)) == [54, 10, 16] and len(set.union(*labels)) == 80
