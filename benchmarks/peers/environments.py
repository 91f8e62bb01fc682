"""Where each system runs: a peer has an environment of its own, and some a network namespace too."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from work import NAMES, OFFLINE, PEERS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = ROOT / ".bench"
NAMESPACE = ROOT / ".ci" / "offline"
FROM_NPM = {"restate": ["@restatedev/restate-server@1.8.1"]}


def command_of(system: str) -> list[Path | str]:
    """The command that starts the system's Python."""
    return [NAMESPACE, _python_of(system)] if system in OFFLINE else [_python_of(system)]


def lacks(peer: str) -> str | None:
    """Names what the peer needs and this machine does not have."""
    programs = (["node", "npm"] if peer in FROM_NPM else []) + (["unshare", "ip"] if peer in OFFLINE else [])
    if missing := [program for program in programs if not shutil.which(program)]:
        return " and ".join(missing)
    if peer in OFFLINE and (tried := subprocess.run([NAMESPACE, "true"], capture_output=True, text=True)).returncode:
        return f"a network namespace ({tried.stderr.strip()})"
    return None


def install(peer: str) -> str:
    """Makes the peer's environment unless it is up to date, and gives the versions that are asked for."""
    requirements = HERE / "requirements" / f"{peer}.txt"
    packages = FROM_NPM.get(peer, [])
    pins = "\n".join([*packages, requirements.read_text()])
    stamp = HOME / peer / "installed.txt"
    wanted = f"{sys.version}\n{pins}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {NAMES[peer]}", file=sys.stderr)
        uv = os.environ.get("UV", "uv")
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, HOME / peer], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", _python_of(peer), "-r", requirements], check=True)
        if packages:
            # Restate's package depends on one whose install script reports the installation.
            flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
            subprocess.run(
                ["npm", "install", *flags, "--prefix", HOME / peer, *packages], check=True, stdout=sys.stderr
            )
        stamp.write_text(wanted)
    return ", ".join(line for line in pins.splitlines() if line and not line.startswith("#"))


def _python_of(system: str) -> str:
    return str(HOME / system / "bin" / "python") if system in PEERS else sys.executable
