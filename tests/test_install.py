"""What users install works away from the checkout."""

import re
import shutil
import subprocess
import sysconfig
import zipfile

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.install

UV = ROOT / ".build/uv/bin/uv"
PULL = """
import subprocess, sys, torch, modelexpress as mx
assert mx.__file__.startswith(sys.prefix), mx.__file__
identity = mx.SourceIdentity(model_name="m", revision="1")
with mx.Peer() as peer:
    if sys.argv[1:]:
        weights = {"w": torch.zeros(1 << 20)}
        print(peer.load(identity, rank=0, weights=weights).origin, int(weights["w"][-1]))
    else:
        peer.share(identity, rank=0, weights={"w": torch.arange(float(1 << 20))})
        subprocess.run([sys.executable, __file__, "pull"], check=True)
"""


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    run(UV, "build", "--quiet", "--wheel", "--out-dir", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    packages = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(built).namelist()}
    assert packages == {"modelexpress", "modelexpress_rl"}
    return built


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is what gets tested."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        run("git", *command.split(), cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.parametrize("build", [wheel, git_url])
def test_the_registry_and_a_pull(build, tmp_path, start_registry, monkeypatch):
    python = tmp_path / "env/bin/python"
    run(UV, "venv", "--quiet", "--python", sysconfig.get_config_var("BINDIR") + "/python3", "env", cwd=tmp_path)
    run(UV, "pip", "install", "--quiet", "--python", python, build(tmp_path / "package"), cwd=tmp_path)
    assert "torch" not in run(UV, "pip", "freeze", "--quiet", "--python", python, cwd=tmp_path)
    verify = subprocess.run([python.with_name("modelexpress"), "verify", "org/model"], capture_output=True, text=True)
    assert verify.returncode == 1 and re.fullmatch(r"modelexpress: this needs vllm\..*\[vllm\].\n", verify.stderr)
    peer = subprocess.run([python, "-c", "from modelexpress import Peer"], capture_output=True, text=True, cwd=tmp_path)
    assert 'Install the extra: pip install ".[nixl]"' in peer.stderr
    registry = start_registry(command=[python.with_name("modelexpress")], cwd=tmp_path)

    # Borrows torch and NIXL from the test environment, after the new one's own packages.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "pull.py").write_text(PULL)
    monkeypatch.setenv("MX_SERVER_ADDRESS", registry.address)
    assert run(python, "pull.py", cwd=tmp_path).split()[-2:] == ["peer", str((1 << 20) - 1)]
