import re
import subprocess
import sys

import pytest

import modelexpress as mx
from modelexpress.errors import SettingsError
from modelexpress.settings import Address
from modelexpress.settings.names import OLDER_NAMES
from tests.support.processes import ROOT, run_command


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MX_TRANSPORT", "rdma"),
        ("MX_SERVER_ADDRESS", "registry:99999"),
        ("MODEL_EXPRESS_URL", "redis://registry:1"),
        ("MX_WORKER_HOST", "0.0.0.0"),
        ("MX_WORKER_HOST", "node:6555"),
        ("MX_WORKER_GRPC_PORT", "-1"),
        ("MX_TRANSFER_TIMEOUT", "0"),
        ("MX_TRANSFER_TIMEOUT", "nan"),
        ("MX_HEARTBEAT_INTERVAL_SECS", "soon"),
        ("MX_NIXL_BACKEND", "GDS"),
        ("MX_MAX_UPLOAD_RATE", "10Gb/s"),
        ("MX_MAX_UPLOAD_RATE", "-1"),
        ("MX_TOPOLOGY", "rack"),
        ("MX_RDMA_NIC_PIN", "mlx5_0;mlx5_1"),
    ],
)
def test_an_invalid_setting_is_named_with_its_value(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(SettingsError, match=f"{name}='{value}' is invalid"):
        mx.Peer()


@pytest.mark.parametrize("text", ["1250000000", "1.25GB/s", "1250 MB", "10Gbit/s"])
def test_rates(text):
    assert mx.Settings(max_upload_rate=text).max_upload_rate == 1_250_000_000


def test_an_invalid_token_is_not_repeated(monkeypatch):
    monkeypatch.setenv("MX_AUTH_TOKEN", "secret words")
    with pytest.raises(SettingsError, match="MX_AUTH_TOKEN") as caught:
        mx.Settings()
    assert "secret" not in str(caught.value)


def test_precedence_and_lenient_spelling(monkeypatch):
    monkeypatch.setenv("MX_SERVER_ADDRESS", "new:1")
    monkeypatch.setenv("MX_TRANSPORT", " TCP\r")
    monkeypatch.setenv("MX_TRANSFER_TIMEOUT", "")
    assert (mx.Settings().server_address, mx.Settings().transport) == ("new:1", "tcp")
    monkeypatch.setenv("MODEL_EXPRESS_URL", "old:1")
    assert mx.Settings().server_address == "old:1"
    assert mx.Settings(server_address="given:1").server_address == "given:1"
    with pytest.raises(SettingsError, match="transprot"):
        mx.Settings(transprot="tcp")


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("registry", ("registry", 8001, False)),
        ("http://registry:9/", ("registry", 9, False)),
        ("https://registry:9", ("registry", 9, True)),
        ("[::1]:9", ("::1", 9, False)),
    ],
)
def test_addresses(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["serve", "--port", "0"], {"MX_HEARTBEAT_TIMEOUT_SECS": "-3"}, "MX_HEARTBEAT_TIMEOUT_SECS='-3'"),
        (["serve", "--port", "0", "--store", "etcd://127.0.0.1"], {}, "no store for 'etcd'"),
        (["identity", "some/model"], {"MX_TRANSPORT": "rdma"}, "'auto', 'nixl' or 'tcp'"),
    ],
)
@pytest.mark.slow
def test_commands_report_bad_input_without_a_traceback(arguments, env, cause):
    result = run_command(*arguments, env=env)
    assert result.returncode == 1 and cause in result.stderr and "Traceback" not in result.stderr


def test_the_package_the_registry_and_help_load_no_torch():
    script = (
        "import sys, modelexpress, modelexpress.cli.serve, modelexpress.cli.app as cli;"
        "modelexpress.MxClient; modelexpress.SourceIdentity; cli.app(['--help'], standalone_mode=False);"
        "sys.exit(sorted({'torch', 'vllm', 'numpy'} & set(sys.modules)) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_the_manual_lists_exactly_the_settings():
    listed = set(re.findall(r"^\| `(\w+)`", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE))
    real = {f"MX_{name.upper()}" for name in mx.Settings.model_fields} | set(OLDER_NAMES.values())
    real |= {"MX_METADATA_BACKEND", "REDIS_URL"}
    assert {name for name in listed if name.isupper()} == real
