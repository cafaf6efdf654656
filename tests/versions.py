"""Builds one wheel, and runs the parity suite on it beside the oldest and the newest jax and torch.

The oldest are the lower bounds in pyproject.toml, and the newest are whatever pip offers. Each pair
gets a virtual environment of several gigabytes, which later runs use again. Options that are not
listed here go to `python -m parity`.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FRAMEWORKS = ("jax", "torch")
OLDEST_MINOR = int(PROJECT["requires-python"].removeprefix(">=3."))

_SHOW_VERSIONS = f"""
import importlib.metadata, platform
print("Python", platform.python_version(), end="")
print(*(f", {{name}} {{importlib.metadata.version(name)}}" for name in {FRAMEWORKS}), sep="")
"""


def interpreters_on_path():
    """Oldest first. A version manager's stub for a Python that is switched off does not run."""
    found = filter(None, (shutil.which(f"python3.{n}") for n in range(OLDEST_MINOR, 30)))
    working = [x for x in found if subprocess.run([x, "-V"], capture_output=True).returncode == 0]
    return working or [sys.executable]


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)


def environment(folder, interpreter):
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Making {folder} with {interpreter}", flush=True)
        subprocess.run([interpreter, "-m", "venv", folder], check=True)
    return python


def build_wheel(python, folder):
    """In isolation, as a user's pip would, so that it takes the oldest XLA headers."""
    shutil.rmtree(folder, ignore_errors=True)
    print("Building the wheel", flush=True)
    pip(python, "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(python, end, wheel):
    bounds = [PROJECT["optional-dependencies"][name][0] for name in FRAMEWORKS]
    wanted = [bound.replace(">=", "==") for bound in bounds] if end == "oldest" else bounds
    pip(python, "install", "--upgrade", *wanted, "flatbuffers")
    pip(python, "uninstall", "--yes", PROJECT["name"])
    pip(python, "install", wheel)


def passes(python, end, parity_options):
    # Away from the source tree, so that only the wheel can be imported.
    def run(*arguments):
        return subprocess.run([python, *arguments], cwd=python.parents[1]).returncode == 0

    outcomes = [run("-m", "parity", *parity_options)]
    if end == "newest":  # Neither framework promises to load what a later release has saved.
        script = ROOT / "tests" / "fixtures" / "run.py"
        outcomes += [run(script, name) for name in FRAMEWORKS]
    return all(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    for end in ("oldest", "newest"):
        add(f"--{end}-python", metavar="PYTHON", help=f"(default: the {end} python3.N on PATH)")
    add("--folder", type=Path, default=ROOT / "build" / "versions", help="for the environments")
    add("--wheel", type=Path, help="test this wheel, and build none")
    options, parity_options = parser.parse_known_args()

    folder, found = options.folder.resolve(), interpreters_on_path()
    pythons = {
        "oldest": environment(folder / "oldest", options.oldest_python or found[0]),
        "newest": environment(folder / "newest", options.newest_python or found[-1]),
    }
    wheel = options.wheel or build_wheel(pythons["oldest"], folder / "wheel")
    verdicts = {}
    for end, python in pythons.items():
        install(python, end, wheel.resolve())
        versions = subprocess.check_output([python, "-c", _SHOW_VERSIONS], text=True).strip()
        print(f"\n{end}: {versions}", flush=True)
        verdicts[f"{end}: {versions}"] = passes(python, end, parity_options)
    print(f"\n{wheel.name}")
    for title, passed in verdicts.items():
        print(f"{title}: {'passed' if passed else 'FAILED'}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
