"""Install Ultralytics, the AGPL baseline of `speed.py`, into a separate virtual environment."""

import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

venv.create(directory := Path(sys.argv[1]), with_pip=True)
pinned = [f"{name}=={version(name).split('+')[0]}" for name in ("torch", "onnxruntime", "openvino")]
packages = ["ultralytics", "onnx", "onnxslim"]
subprocess.run([directory / "bin/pip", "install", "-q", *packages, *pinned], check=True)
