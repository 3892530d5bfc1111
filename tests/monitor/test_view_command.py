"""`rollwright view`: its server, its export and its errors."""

import io
import json
import re
import signal
import socket
import subprocess
import sys
from base64 import b64decode
from contextlib import closing
from hashlib import sha256
from http.client import HTTPConnection
from random import Random
from urllib.parse import urlsplit
from urllib.request import urlopen

from PIL import Image
from typer.testing import CliRunner

from monitor.journals import MARKUP, add_step, episode, new_run, picture, run_of, seeing, viewing, writing
from rollwright.cli.main import app
from rollwright.monitor.viewer import page as export
from rollwright.monitor.viewer.server import listen


def request(address, path, method="GET", **headers):
    with closing(HTTPConnection(urlsplit(address).netloc, timeout=60)) as connection:
        connection.request(method, urlsplit(address).path.rstrip("/") + path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def view(*arguments):
    return CliRunner().invoke(app, ["view", *map(str, arguments)])


def exported(file):
    return json.loads(re.search(r'id="exported">([^<]*)</script>', file.read_text("utf-8"))[1])


def test_the_server_answers_only_gets_of_its_own_pages_under_its_own_name(tmp_path):
    with viewing(run_of(tmp_path / "run", 1)) as address:
        assert request(address, "/runs", Host="localhost:9000") == (200, b'["run"]')
        assert request(address, "/runs", Host="localhost.example")[0] == 403
        assert {request(address, "/runs", method)[0] for method in ("POST", "HEAD", "PUT", "OPTIONS")} == {501}
        assert request(address, "/runs/0/episodes?step=many")[0] == 400
        assert {request(address, path)[0] for path in ("/run.json", "/../page.py", "/runs/1/news")} == {404}


def test_nothing_is_served_without_the_token_which_is_new_at_each_start(tmp_path):
    path = run_of(tmp_path / "run", 1)
    with viewing(path) as address, viewing(path) as other:
        origin, token = address.rstrip("/").rsplit("/", 1)
        for guess in ("", f"/{token[:-1]}", f"/{token}0", urlsplit(other).path, "/%C3%A9"):
            for page in ("/", "/runs", "/runs/0/details", "/runs/0/episode?id=g1.0"):
                status, body = request(origin + guess, page)
                assert status == 403 and token.encode() not in body
        assert request(address, "/")[0] == 200
        with urlopen(address.rstrip("/"), timeout=60) as response:
            assert (response.url, response.headers["Referrer-Policy"]) == (address, "no-referrer")


def test_every_answer_has_the_headers_that_keep_other_pages_out(tmp_path):
    with viewing(run_of(tmp_path / "run", 1)) as address:
        own = urlsplit(address).path
        with closing(HTTPConnection(urlsplit(address).netloc, timeout=60)) as connection:
            for path in ("/", own[:-1], own, f"{own}runs", f"{own}absent"):
                connection.request("GET", path)
                response = connection.getresponse()
                response.read()
                policy = response.headers["Content-Security-Policy"]
                assert policy.startswith("default-src 'none'") and policy.endswith("frame-ancestors 'none'")
                assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
                assert response.headers["X-Content-Type-Options"] == "nosniff"
                assert response.headers["Cache-Control"] == "no-store"
                assert response.headers["Content-Type"].endswith("; charset=utf-8")


def test_the_command_serves_until_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "rollwright", "view", run_of(tmp_path / "run", 1), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://\S+", process.stderr.readline())[0]
            assert request(address, "/runs") == (200, b'["run"]')
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


SLOW_VIEWER = """
import signal, time
from rollwright.monitor.viewer.server import Viewer

def read_for_ever(*_):
    print("reading", flush=True)
    time.sleep(3600)

signal.signal(signal.SIGINT, signal.default_int_handler)
Viewer._get = read_for_ever
with Viewer([], 0) as viewer:
    print(viewer.address, flush=True)
    try:
        viewer.serve_forever()
    except KeyboardInterrupt:
        pass
"""


def test_ctrl_c_does_not_wait_for_a_read_of_the_journal():
    with subprocess.Popen([sys.executable, "-c", SLOW_VIEWER], stdout=subprocess.PIPE, text=True) as process:
        try:
            address = urlsplit(process.stdout.readline().strip())
            with closing(HTTPConnection(address.netloc, timeout=60)) as connection:
                connection.request("GET", f"{address.path}runs")
                assert process.stdout.readline() == "reading\n"
                process.send_signal(signal.SIGINT)
                assert process.wait(20) == 0
        finally:
            process.kill()


def test_it_listens_on_loopback():
    with listen([], 0) as server:
        assert server.socket.getsockname()[0] == "127.0.0.1"


def test_viewing_changes_nothing_in_the_folder(tmp_path):
    path = run_of(tmp_path / "run", 2)
    before = {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))}
    with viewing(path) as address:
        for question in ("news", "details", "diagnosis", "indexed", "episodes", "timeline", "episode?id=g1.0"):
            assert request(address, f"/runs/0/{question}")[0] == 200
    assert view(path, "--html", tmp_path / "run.html").exit_code == 0
    assert {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))} == before


def test_odd_values_become_valid_json(tmp_path):
    with writing(path := new_run(tmp_path / "run")) as journal:
        odd = episode("g1", 0, MARKUP, example={None: "\ud800", 1.5: b"\xff", "big": 2**80})
        add_step(journal, 1, [odd], loss=float("nan"), grad_norm=float("inf"))
    assert view(path, "--html", tmp_path / "run.html").exit_code == 0
    [run] = exported(tmp_path / "run.html")
    assert [run["news"]["steps"][0][key] for key in ("loss", "grad_norm")] == [None, None]
    [shown] = run["episodes"]["g1.0"]
    assert dict(shown["example"]) == {"null": "\\ud800", "1.5": "b'\\xff'", "big": str(2**80)}
    assert shown["turns"][1]["reply"]["parts"] == [MARKUP]


def test_an_export_holds_every_step_and_says_how_many_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_EPISODES", 18)
    result = view(run_of(tmp_path / "run", 16), "--html", tmp_path / "run.html")
    [run] = exported(tmp_path / "run.html")
    assert "18 of 64 episodes" in result.output
    assert (len(run["news"]["steps"]), len(run["rows"]), len(run["timeline"]["episodes"])) == (16, 18, 18)


def test_only_raster_images_are_served_and_as_png_or_jpeg(tmp_path):
    png, tiff, svg = picture("red"), picture("blue", kind="TIFF"), b'<svg xmlns="http://www.w3.org/2000/svg"/>'
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, [seeing("g1", 0, png, tiff, svg)])
    with viewing(path) as address:
        answers = [
            request(address, f"/runs/0/image?digest={sha256(file).hexdigest()}") for file in (png, tiff, svg, b"")
        ]
    assert [status for status, _ in answers] == [200, 200, 404, 404] and answers[0][1] == png
    converted = Image.open(io.BytesIO(answers[1][1]))
    assert (converted.format, converted.getpixel((0, 0))) == ("PNG", (0, 0, 255))


def test_an_export_holds_small_copies_of_images_up_to_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MAX_IMAGE_BYTES", 500_000)
    files = []
    for seed in range(4):
        Image.frombytes("L", (1000, 500), Random(seed).randbytes(500_000)).save(file := io.BytesIO(), "BMP")
        files.append(file.getvalue())
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, [seeing("g1", 0, b"broken", *files)])
    assert view(path, "--html", tmp_path / "run.html").exit_code == 0
    urls = exported(tmp_path / "run.html")[0]["images"].values()
    assert 0 < len(urls) < len(files) and sum(map(len, urls)) <= 500_000
    assert exported(tmp_path / "run.html")[0]["images_left_out"] == len(files) - len(urls)
    images = [Image.open(io.BytesIO(b64decode(url.removeprefix("data:image/jpeg;base64,")))) for url in urls]
    assert {(image.format, image.size) for image in images} == {("JPEG", (768, 384))}


def test_mistakes_end_in_a_message(tmp_path):
    path = new_run(tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            ([tmp_path], "is not a Rollwright run"),
            ([path, "--port", taken.getsockname()[1]], "Change --port"),
            ([path, "--html", path / "run.json"], "End the name in .html"),
            ([path, "--html", tmp_path / "absent/run.html"], "Cannot write"),
        ]:
            result = view(*arguments)
            assert result.exit_code == 2 and message in result.output
