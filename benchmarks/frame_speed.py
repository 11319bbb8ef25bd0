"""Seconds per frame, after the camera is calibrated.

python benchmarks/frame_speed.py IMAGE MODEL[:VIEW]...
"""

import sys
from functools import partial
from timeit import repeat

import barreleye

image = barreleye.read_image(sys.argv[1])
for argument in sys.argv[2:]:
    model, _, view = argument.partition(":")
    detector = barreleye.load(model, view=view or "raw")
    print(f"{argument}: {min(repeat(partial(detector, image), number=1, repeat=4)):.2f} s")
