"""Finding a model's files, and reading their headers: on disk, in the Hub's cache, and from a stand-in for the Hub."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy
import pytest
import torch
from huggingface_hub import constants

from headers import write_header
from stepforge import ConfigError
from stepforge.jobs import hub
from stepforge.jobs.job import Lookup, Source
from stepforge.jobs.sources import MissingPartError, read_header

NAME, COMMIT = "someone/model", "c" * 40
BIG = (2**12, 2**12)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shapes(name, part="", lookup=None, **more):
    header = read_header(Source("the_key", name, part, **more), lookup or Lookup())
    return {key: each.shape for key, each in header.items()}


def pipeline(folder):
    write_header(f"{folder}/unet/model-00001-of-00002.safetensors", {"a.weight": BIG})
    write_header(f"{folder}/unet/model-00002-of-00002.safetensors", {"b.weight": BIG})
    write_header(f"{folder}/vae/model.safetensors", {"whole.weight": (2, 2)})
    write_header(f"{folder}/vae/model.fp16.safetensors", {"half.weight": (2, 2)})
    for name in ("model_index.json", "unet/config.json", "vae/config.json"):
        Path(folder, name).write_text("{}")


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `served`, and counts the bytes of models that it sends."""

    def do_GET(self):
        self.server.asked.append(self.path)
        if "gated" in self.path:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if NAME not in self.path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            names = [each.relative_to("served").as_posix() for each in Path("served").rglob("*.*")]
            return self.answer(200, json.dumps({"id": NAME, "siblings": [{"rfilename": n} for n in names]}).encode())
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with Path("served", self.path.partition("/resolve/main/")[2]).open("rb") as stream:
            stream.seek(first)
            body = stream.read(last - first + 1)
        self.server.sent += len(body)
        return self.answer(206, body)

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    pipeline("served")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.sent = [], 0
        address = f"http://127.0.0.1:{server.server_port}"
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    hub.files_in.cache_clear()
    hub._read.cache_clear()


def cache_pipeline(cache="cache"):
    root = Path(cache, "models--someone--model")
    pipeline(root / "snapshots" / COMMIT)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text(COMMIT)
    return root / "snapshots" / COMMIT


def test_only_headers_come_from_the_hub_and_nothing_is_stored(server):
    assert shapes(NAME, "unet") == {"a.weight": BIG, "b.weight": BIG}
    assert 0 < server.sent < 2**19
    assert not Path("cache").exists()


def test_the_address_of_a_file_is_read(server):
    assert shapes(f"https://huggingface.co/{NAME}/blob/main/vae/model.fp16.safetensors") == {"half.weight": (2, 2)}


@pytest.mark.parametrize("cache", ["cache", "moved"])
def test_a_downloaded_model_needs_no_request(server, cache):
    cache_pipeline(cache)
    assert shapes(NAME, "vae", Lookup(cache=None if cache == "cache" else cache)) == {"whole.weight": (2, 2)}
    assert not server.asked


def test_what_a_download_still_lacks_comes_from_the_hub(server):
    (cache_pipeline() / "unet" / "model-00002-of-00002.safetensors").unlink()
    assert len(shapes(NAME, "unet")) == 2
    with pytest.raises(ConfigError, match=r"offline.*00002-of-00002\.safetensors is missing"):
        shapes(NAME, "unet", Lookup(is_offline=True))


@pytest.mark.parametrize("by_variable", [False, True])
def test_an_offline_trainer_makes_no_request(server, monkeypatch, by_variable):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_variable)
    with pytest.raises(ConfigError, match="offline"):
        shapes(NAME, "unet", Lookup(is_offline=not by_variable))
    assert not server.asked


@pytest.mark.parametrize(
    "name", ["models/mine.safetensors", "C:\\models\\sdxl", "/home/me/sdxl", "my/own/model", "sdxl"]
)
def test_a_path_is_never_sent_to_the_hub(server, name):
    with pytest.raises(ConfigError, match=r"no file or folder.*the_key"):
        shapes(name)
    assert not server.asked


@pytest.mark.parametrize(("name", "message"), [("someone/gated", "is gated"), ("someone/other", "no such model")])
def test_the_hubs_refusal_is_explained(server, name, message):
    with pytest.raises(ConfigError, match=message):
        shapes(name)


def test_a_damaged_file_on_the_hub_is_named(server):
    Path("served/vae/model.safetensors").write_bytes(b"\x10" + bytes(7) + b"not a header, no")
    with pytest.raises(ConfigError, match="damaged"):
        shapes(NAME, "vae")


def test_a_variant_is_taken_where_there_is_one():
    pipeline("sd")
    write_header("sd/vae/consolidated.safetensors", {"copy": (2, 2)})
    assert shapes("sd", "vae", variant="fp16") == {"half.weight": (2, 2)}
    assert len(shapes("sd", "unet", variant="fp16")) == 2


def test_a_relative_path_from_windows_is_found_around_the_config():
    pipeline("trainer/models/sd")
    assert len(shapes("models\\sd", "transformer", Lookup(Path("trainer/configs/mine.json").absolute().parents))) == 2


@pytest.mark.parametrize(
    ("encoders", "second"), [(("t5xxl", "clip_g", "clip_l"), "clip_g"), (("t5xxl", "clip_l"), "t5xxl")]
)
def test_the_encoders_of_a_single_file_are_numbered_as_in_its_pipeline(encoders, second):
    names = ["model.diffusion_model.a", *(f"text_encoders.{name}.{name}" for name in encoders)]
    write_header("all.safetensors", dict.fromkeys(names, (2, 2)))
    found = [list(shapes("all.safetensors", part)) for part in ("transformer", "text_encoder", "text_encoder_2")]
    assert found == [["a"], ["clip_l"], [second]]
    with pytest.raises(MissingPartError, match="has no vae"):
        shapes("all.safetensors", "vae")


def test_a_changed_file_is_read_again():
    for size in (2, 3):
        write_header("model.safetensors", {"weight": (size, size)})
        assert shapes("model.safetensors") == {"weight": (size, size)}


def test_a_file_of_torchs_is_sized():
    torch.save({"state_dict": {"a": torch.ones(3, 5, dtype=torch.bfloat16), "n": torch.arange(4)}}, "model.pth")
    header = read_header(Source("", "model.pth"), Lookup())
    assert list(header.values()) == [((3, 5), "bf16", 30, True), ((4,), "int64", 32, False)]


def test_a_file_that_holds_code_is_not_run():
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    torch.save({"a": Trap()}, "model.ckpt")
    with pytest.raises(ConfigError, match="holds code"):
        shapes("model.ckpt")
    assert not Path("ran").exists()


def test_a_gguf_file_has_its_true_shapes_and_its_packed_bytes():
    import gguf

    writer, kind = gguf.GGUFWriter("model.gguf", "flux"), gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("a.weight", gguf.quantize(numpy.ones((8, 64), "float32"), kind), raw_dtype=kind)
    writer.add_tensor("a.bias", numpy.ones(8, "float32"))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    header = read_header(Source("", "model.gguf"), Lookup())
    assert header == {"a.weight": ((8, 64), "q8_0", 8 * 2 * 34, True), "a.bias": ((8,), "fp32", 32, True)}
    whole = Path("model.gguf").read_bytes()
    for length in (0, 3, 40, 100, len(whole) - 100):
        Path(f"{length}.gguf").write_bytes(whole[:length])
        with pytest.raises(ConfigError, match="cut off"):
            shapes(f"{length}.gguf")
