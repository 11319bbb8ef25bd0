"""Time `dewarp` against FFmpeg's v360 filter on 1080p video, with the same encoder and size.

    python benchmarks/dewarp_speed.py CLIP [--seconds 60] [--ffmpeg PATH]

CLIP is a fisheye video, which is first scaled to 1920x1080 and looped. Both programs get the lens
and the pose, and interpolate bilinearly. The times include process startup.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Per mount: pitch, panorama size, horizontal FOV in degrees, and the equivalent v360 options.
CASES = {
    "wall": (0, "1920x1080", "180", "output=cylindrical:h_fov=180:v_fov=83:w=1920:h=1080"),
    # v360 cannot offset the panorama vertically, so crop the half that contains the image.
    "ceiling": (90, "2560x640", "360", "output=e:pitch=90:w=2560:h=1280,crop=iw:ih/2:0:ih/2"),
}
ENCODER = ["-c:v", "libx264", "-preset", "superfast", "-tune", "zerolatency", "-crf", "24"]
FOCAL = 540 / 1.6144  # 185 degrees across the frame's height


def measure_command(command):
    """Run `command`, and return its wall-clock seconds and CPU seconds."""
    before, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run(command, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - start_time, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip")
    parser.add_argument("--seconds", type=int, default=60, help="video duration, at 25 frames/s")
    parser.add_argument("--ffmpeg", default="ffmpeg")
    parser.add_argument("--keep", type=Path, help="output directory in which to keep the videos")
    arguments = parser.parse_args()
    ffmpeg, frame_count = [arguments.ffmpeg, "-v", "error", "-y"], 25 * arguments.seconds
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = arguments.keep or Path(temp_directory)
        directory.mkdir(exist_ok=True)
        video, rig = directory / "1080p.mp4", directory / "rig.json"
        resize_filter = "scale=-2:1080,pad=1920:1080:-1:-1,setsar=1,setpts=N/25/TB,format=yuv420p"
        source = ["-stream_loop", "-1", "-i", arguments.clip, "-vf", resize_filter, "-r", "25"]
        subprocess.run(
            [*ffmpeg, *source, "-frames:v", str(frame_count), *ENCODER, video], check=True
        )
        lens = {"model": "equidistant", "size": [1920, 1080], "centre": [960, 540]}
        lens |= {"focal": [FOCAL, FOCAL], "fov": 185}
        for mount, (pitch, size, fov, v360) in CASES.items():
            rig.write_text(json.dumps({"cameras": [{"lens": lens, "pose": {"pitch": pitch}}]}))
            dewarp_arguments = [
                "dewarp",
                video,
                "--rig",
                rig,
                "--size",
                size,
                "--fov",
                fov,
                "--overwrite",
            ]
            v360 = f"v360=fisheye:ih_fov=329:iv_fov=185:{v360}"
            commands = {
                "barreleye": [
                    sys.executable,
                    "-m",
                    "barreleye",
                    *dewarp_arguments,
                    "-o",
                    directory / mount,
                ],
                "v360": [*ffmpeg, "-i", video, "-vf", v360, *ENCODER, directory / f"{mount}.mp4"],
            }
            for name, command in commands.items():
                seconds, cpu = measure_command(command)
                frame_rate = f"{frame_count / seconds:.1f} frames/s"
                print(f"{mount} {size} {name}: {seconds:.1f} s, {frame_rate}, {cpu:.1f} CPU s")


if __name__ == "__main__":
    main()
