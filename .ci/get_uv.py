"""Installs uv into .tools/ with whichever pip can be had. Debian's bare python3 has neither pip nor ensurepip."""

import hashlib
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def pip_command(scratch: Path) -> list[str]:
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if find_spec("ensurepip") and not subprocess.run([sys.executable, "-m", "venv", scratch]).returncode:
        return [str(scratch / "bin" / "python"), "-m", "pip"]
    # pip runs from its own wheel, and the lock file says where that is and what it must hash to.
    packages = tomllib.loads((ROOT / "uv.lock").read_text(encoding="utf-8"))["package"]
    wheel = next(package["wheels"][0] for package in packages if package["name"] == "pip")
    with urllib.request.urlopen(wheel["url"], timeout=60) as response:
        data = response.read()
    if f"sha256:{hashlib.sha256(data).hexdigest()}" != wheel["hash"]:
        raise OSError(f"{wheel['url']} does not have the hash that uv.lock gives")
    (scratch / "pip.whl").write_bytes(data)
    return [sys.executable, str(scratch / "pip.whl" / "pip")]


def main() -> None:
    print("Installing uv into .tools/", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            options = ["--quiet", "--upgrade", "--only-binary", ":all:", "--target", str(ROOT / ".tools")]
            subprocess.run([*pip_command(Path(scratch)), "install", *options, "uv"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"uv could not be installed ({error}). Install it by other means, and run make again.")


if __name__ == "__main__":
    main()
