"""Reproduce docs/figures.md: python benchmarks/run.py SHARED OUT [NAME...]

A NAME is a section of figures.yaml, or one of its groups. Without NAME, the group `short` runs,
which is everything except the long training runs and the soak test. Those are the group `long`.

OUT/NAME/result.txt records the hardware, each command and its output. A section that already has
this file is skipped. A section that fails writes failure.txt instead, and the others still run.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

import yaml

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
GROUPS = yaml.safe_load((BENCHMARK_DIRECTORY / "figures.yaml").read_text())
SECTIONS = {name: lines for group in GROUPS.values() for name, lines in group.items()}
# The placeholders for a section's output. That section runs before any that uses its placeholder.
OUTPUT_PATHS = {
    "warped": Path("warped/data"),
    "peer": Path("peer/environment/bin/python"),
    "student": Path("adapt/student"),
}


def describe_hardware():
    name, flags, cpuinfo = platform.processor(), [], Path("/proc/cpuinfo")
    if cpuinfo.exists():
        name = "".join(re.findall(r"model name\s*: (.*)", cpuinfo.read_text())[:1]) or name
        flags = sorted(
            set(re.findall(r"\b(?:avx2|avx512f|\w*vnni|\w+bf16)\b", cpuinfo.read_text()))
        )
    return f"{name}, {os.cpu_count()} cores, {' '.join(flags)}; {platform.system()}"


def build_placeholders(shared, output_directory):
    return {
        "shared": shared,
        "clips": shared / "data/clips",
        "real": shared / "data/real",
        "nano": shared / "models/yolox_nano.onnx",
        "v5": shared / "models/yolov5n.pt",
    } | {name: output_directory / path for name, path in OUTPUT_PATHS.items()}


def build_command(line, placeholders):
    """Convert a line of figures.yaml to an argument list, expanding placeholders and globs."""
    tokens = [token.format(**placeholders) for token in shlex.split(line)]
    tokens = [entry for token in tokens for entry in sorted(glob(token)) or [token]]  # noqa: PTH207
    if tokens[0] == str(placeholders["peer"]):
        return tokens
    if tokens[0].endswith(".py"):
        return [sys.executable, str(BENCHMARK_DIRECTORY / tokens[0]), *tokens[1:]]
    return [sys.executable, "-m", *tokens]


def select_sections(names):
    """Return the sections that `names` select, each after those whose output it uses."""
    if unknown := set(names) - {*GROUPS, *SECTIONS}:
        sys.exit(f"NAME must be one of {', '.join([*GROUPS, *SECTIONS])}, got {', '.join(unknown)}")
    selected = []
    for section in (section for name in names for section in GROUPS.get(name, [name])):
        text = "".join(SECTIONS[section])
        selected += [path.parts[0] for key, path in OUTPUT_PATHS.items() if f"{{{key}}}" in text]
        selected.append(section)
    return list(dict.fromkeys(selected))


def run_section(name, directory, placeholders):
    """Run the commands of section `name` in `directory`, and return the path of their output."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    text, path = describe_hardware() + "\n", directory / "result.txt"
    for line in SECTIONS[name]:
        print(f"{name}: {line}", file=sys.stderr)
        try:
            output = subprocess.check_output(
                build_command(line, placeholders), cwd=directory, stderr=subprocess.STDOUT
            ).decode()
        except (subprocess.CalledProcessError, OSError) as error:
            output = f"{getattr(error, 'output', b'').decode()}{error}\n"
            path = directory / "failure.txt"
        text += f"\n$ {line}\n{output}"
    path.write_text(text)
    return path


def main(shared, output_directory, *names):
    output_directory = Path(output_directory).resolve()
    placeholders = build_placeholders(Path(shared).resolve(), output_directory)
    # Some scripts import `benchmarks` or `recipes`, which are not installed.
    search_paths = [str(BENCHMARK_DIRECTORY.parent), os.environ.get("PYTHONPATH", "")]
    os.environ |= {"YOLO_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(filter(None, search_paths))}
    failures = []
    for name in select_sections(names or ["short"]):
        if not (path := output_directory / name / "result.txt").exists():
            path = run_section(name, path.parent, placeholders)
        print(f"# {name}\n{path.read_text()}", flush=True)
        if path.name != "result.txt":
            failures.append(str(path))
    if failures:
        sys.exit(f"Some commands failed; see {', '.join(failures)}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
