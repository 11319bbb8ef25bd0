import json
import shutil
from contextlib import ExitStack, chdir, closing

import pytest
from service import live
from support import write_video

import barreleye
from barreleye.storage.database import Database


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    """Two seconds, in which one car crosses `live.LINE` inward and passes through `live.ZONE`."""
    return write_video(
        tmp_path_factory.mktemp("street") / "street.mp4", live.render_street(), rate=10
    )


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    """Starts a server, and gives an HTTP client that has it as `server`."""

    def start(sources, **options):
        options = {"model": live.find_cars, "port": 0, **live.OPTIONS, **options}
        server = barreleye.serve(sources, tmp_path / "out", wait=False, **options)
        return live.open_client(stack, server)

    return start


@pytest.fixture
def broker(stack, tmp_path):
    if not live.find_mosquitto():
        pytest.skip("mosquitto is not installed; Debian and conda-forge have it")
    return stack.enter_context(live.create_mosquitto(tmp_path))


@pytest.fixture
def rtsp(stack, tmp_path):
    if not shutil.which("mediamtx"):
        pytest.skip("mediamtx is not installed; conda-forge has it")
    return stack.enter_context(live.create_mediamtx(tmp_path))


@pytest.fixture(scope="session")
def street_run(tmp_path_factory):
    """A run of `track` on two files of four seconds; a car crosses `live.LINE` every two."""
    directory = tmp_path_factory.mktemp("run")
    (directory / "videos").mkdir()
    for number in (1, 2):
        frames = [frame - number for frame in 2 * live.render_street()]  # a copy would be skipped
        write_video(directory / f"videos/street-{number}.mp4", frames)
    camera = {"name": "street", "source": "*street*", "lines": {"road": live.LINE}}
    (directory / "rig.json").write_text(json.dumps({"cameras": [camera]}))
    with chdir(directory):
        barreleye.track("videos", "out", rig="rig.json", model=live.find_cars, **live.OPTIONS)
    with closing(Database(directory / "out/barreleye.db")) as database:
        database.save_states({"working directory": str(directory / "absent")})
    return directory


@pytest.fixture
def tracked_street(street_run, tmp_path):
    """The output directory in a copy of `street_run`."""
    return shutil.copytree(street_run, tmp_path / "run") / "out"


@pytest.fixture
def open_page(browser, stack):
    def open_page(url, routes=(), **options):
        page = stack.enter_context(browser.new_page(**options))
        for pattern, handler in routes:
            page.route(pattern, handler)
        page.set_default_timeout(90_000)
        page.errors = []
        page.on("console", lambda message: page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.goto(url)
        return page

    return open_page
