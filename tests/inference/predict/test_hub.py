"""transformers' pipelines, and a round trip through a mock of the hub on 127.0.0.1."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from transformers import pipeline

from uniter import Predictor
from uniter.data.store import FeatureStore

REPO = "someone/model"


class Hub(BaseHTTPRequestHandler):
    """One repository, whose files are `server.files`."""

    def do_POST(self):
        body, files = self.rfile.read(int(self.headers["Content-Length"])), self.server.files
        url, answer = f"{self.server.url}/{REPO}", {}
        if "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            answer = {"files": [{"path": f["path"]} | plain for f in json.loads(body)["files"]]}
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            answer = {"commitUrl": f"{url}/commit/{self.commit}", "commitOid": self.commit}
        self.reply(json.dumps({"url": url} | answer).encode())

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        if "/resolve/" in path:
            self.reply(files.get(path.split("/", 5)[5]))
        elif "/tree/" in path:
            self.reply(b"[]")
        else:
            siblings = [{"rfilename": name} for name in files]
            self.reply(json.dumps({"id": REPO, "sha": self.commit, "siblings": siblings}).encode())

    do_HEAD = do_GET

    @property
    def commit(self):
        return hashlib.sha1(repr(self.server.files).encode()).hexdigest()

    def reply(self, content):
        self.send_response(404 if content is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if content is None else {}
        content = content or b""
        headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for name, value in (headers | {"X-Repo-Commit": self.commit}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    import huggingface_hub
    import transformers.utils.hub

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
    # Each client reads the address once. Made after the patch below, it would keep the mock's.
    for client in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", server.url)
    constants = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("HF_TOKEN", "mock")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server.files
    server.shutdown()
    server.server_close()


def test_a_pushed_predictor_is_whole(hub, album, predictor, grid, same):
    assert REPO in predictor.push_to_hub(REPO)
    assert {"model.safetensors", "tokenizer.json", "processor_config.json"} <= hub.keys()
    assert f'from_pretrained("{REPO}")' in hub["README.md"].decode()
    assert not any(str(album.model).encode() in content for content in hub.values())
    photo = album.photos / "0.png"
    same([Predictor.from_pretrained(REPO, detector=grid)(photo, "cat")], [predictor(photo, "cat")])

    hub["README.md"] = b"My own words."
    predictor.push_to_hub(REPO)
    assert hub["README.md"] == b"My own words."


def test_model_and_processor_can_be_pushed_apart(hub, predictor):
    predictor.model.push_to_hub(REPO)
    predictor.processor.push_to_hub(REPO)
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= hub.keys()
    assert b"# UNITER for visual question answering" in hub["README.md"]
    assert json.loads(hub["processor_config.json"])["box_settings"][0]["max_boxes"] == 7


def test_pipelines(album, predictor, trained, problems, same):
    regions, photo = FeatureStore(album.features)[0], album.photos / "0.png"
    ask = pipeline("uniter", model=album.model, top_k=2)
    expected = predictor(regions, "cat", top=2)
    same([ask(regions, "cat"), ask({"image": regions, "question": "cat"})], [expected] * 2)
    same(ask([{"image": regions, "question": "cat"}] * 2, top_k=1), [expected[:1]] * 2)
    ask = pipeline("uniter", model=predictor.model, processor=predictor.processor)
    same([ask(image=photo, question="cat")], [predictor(photo, "cat")])

    regions = FeatureStore(problems.folder / "features")[0]
    assert list(pipeline("uniter", model=trained("regression"))(regions, "what")[0]) == ["value"]
