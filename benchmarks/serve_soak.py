"""Soak test of `serve` with RTSP cameras and an open page: frame rate, lag, memory, files.

    python benchmarks/serve_soak.py --minutes 60
    python benchmarks/serve_soak.py --minutes 5 --cameras 6 --model M CLIP...

Without clips, the cameras stream a small synthetic street, and a threshold detector finds its cars.
Clips are replayed without re-encoding. Requires mediamtx, mosquitto and Chromium, and Linux for the
process metrics. Memory, files and cores are those of the server and its workers. The senders and
the browser run on the same cores; `--no-page` leaves the browser out.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from service import live
from support import write_video

WARM_UP_FRAMES = 40  # auto-calibration probes the first frames


def build_camera_entry(camera_number, url, clip):
    with av.open(str(clip)) as container:
        codec = container.streams.video[0].codec_context
        size = [codec.width, codec.height]

    def scale_points(points):
        return (np.multiply(points, size) / live.SIZE).tolist()

    return {
        "name": f"camera {camera_number}",
        "source": url,
        "size": size,
        "lines": {"road": scale_points(live.LINE)},
        "zones": {"junction": scale_points(live.ZONE)},
        "bays": {"left": scale_points(live.TAKEN), "right": scale_points(live.FREE)},
        "alerts": [{"line": "road", "direction": "in"}],
    }


def fetch_metrics(client, server):
    status, processes = client.get("/api/status").json(), [server, *server.children()]
    return {
        "time": time.monotonic(),
        "frames": np.array([camera["frames"] for camera in status["cameras"]]),
        "read": sum(camera["frames"] + camera["skipped"] for camera in status["cameras"]),
        "lag": [camera["lag"] for camera in status["cameras"]],
        "events": status["last_event"],
        "megabytes": sum(process.memory_info().rss for process in processes) / 1e6,
        "files": sum(process.num_fds() for process in processes),
        "cpu": sum(sum(process.cpu_times()[:2]) for process in processes),
    }


def print_report(name, samples):
    first, last = samples[0], samples[-1]
    seconds = last["time"] - first["time"]
    rates = " ".join(f"{rate:.2f}" for rate in (last["frames"] - first["frames"]) / seconds)
    # A read rate below the cameras' frame rate means that lag accumulates before decoding.
    rates += f" of {(last['read'] - first['read']) / seconds / len(last['frames']):.2f} read"
    lags = np.array([s["lag"] for s in samples], float)
    print(
        f"{name:>8}  frames/s {rates}  lag median {np.nanmedian(lags):.2f} s, "
        f"max {np.nanmax(lags):.2f} s, down {np.isnan(lags).sum()}  {last['megabytes']:.1f} MB  "
        f"{last['files']:.0f} files  {(last['cpu'] - first['cpu']) / seconds:.2f} cores  "
        f"{last['events']} events",
        flush=True,
    )


def open_page(playwright, url, errors):
    """Open `url`, and return a function that sleeps while the page's `errors` are collected."""
    page = live.launch_chromium(playwright).new_page(viewport={"width": 1366, "height": 900})
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.goto(url)
    return lambda seconds: page.wait_for_timeout(1000 * seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", nargs="*", type=Path)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--cameras", type=int, default=4)
    parser.add_argument("--model", help="model to use with clips; default: the default model")
    parser.add_argument("--keep-mb", type=float, default=1000)
    parser.add_argument("--workers", type=int, help="default: as for serve")
    parser.add_argument("--no-page", action="store_true")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clips, options = arguments.clips, dict(live.OPTIONS)
        if clips:
            model = arguments.model
            options = {
                "model": str(Path(model).absolute()) if Path(model or "?").exists() else model
            }
        clips = clips or [write_video(directory / "street.mp4", live.render_street(), rate=2)]
        rtsp = stack.enter_context(live.create_mediamtx(directory))
        broker = stack.enter_context(live.create_mosquitto(directory))
        cameras = []
        for camera_number, clip in enumerate(islice(cycle(clips), arguments.cameras), 1):
            address = f"rtsp://me:{live.PASSWORD}@127.0.0.1:{rtsp.port}/cam{camera_number}"
            stack.enter_context(live.Replay(clip, address))
            cameras.append(build_camera_entry(camera_number, address, clip))
        port = live.find_free_port()
        options |= {"mqtt": f"mqtt://127.0.0.1:{broker.port}", "keep_mb": arguments.keep_mb}
        options["workers"] = arguments.workers
        program = stack.enter_context(
            live.create_server_process(directory, port, {"cameras": cameras}, **options)
        )
        url = f"http://127.0.0.1:{port}"
        client = stack.enter_context(httpx.Client(base_url=url, timeout=60))
        read_sample = partial(fetch_metrics, client, psutil.Process(program.process.pid))
        errors, sleep, deadline = [], time.sleep, time.monotonic() + 600
        if not arguments.no_page:
            sleep = open_page(stack.enter_context(sync_playwright()), url, errors)
        while (read_sample()["frames"] < WARM_UP_FRAMES).any():
            assert time.monotonic() < deadline, f"a camera has under {WARM_UP_FRAMES} frames"
            sleep(0.5)
        samples, step = [read_sample()], arguments.minutes / 2
        for period in range(1, 13):
            for _ in range(10):
                sleep(step)
                samples.append(read_sample())
            print_report(f"{arguments.minutes * period / 12:.1f} min", samples[-11:])
        print_report("all", samples)
        print(f"{len(errors)} errors in the page", *errors[:5], sep="\n")


if __name__ == "__main__":
    main()
