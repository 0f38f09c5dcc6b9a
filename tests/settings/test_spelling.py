"""Settings as people, gRPC and Kubernetes write them."""

import asyncio
import datetime
import logging
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import modelexpress as mx
from modelexpress.cli.serve import _url_from_environment, open_store
from modelexpress.errors import SettingsError
from modelexpress.settings import Address, StorageSettings, fields
from tests.support.processes import run_command

CLEAN = {
    "MX_SERVER_ADDRESS": "registry:9",
    "MX_AUTH_TOKEN": "a$B#c",
    "MX_SERVICE_ACCOUNTS": "a:b,c:d",
    "MX_TOKEN_AUDIENCE": "ours",
    "MX_KUBERNETES_DIR": "/k",
    "MX_TLS_DIR": "/t",
    "MX_TRANSPORT": "tcp",
    "MX_NIXL_BACKEND": "ucx",
    "MX_WORKER_HOST": "10.0.0.1",
    "MX_MAX_UPLOAD_RATE": "1GB/s",
    "MX_TOPOLOGY": "zone=a",
    "MX_RDMA_NIC_PIN": "mlx5_0",
    "MX_LOG_LEVEL": "debug",
    "MX_MODEL_REVISION": "r1",
    "MX_MODEL_URI": "s3://b/m",
    "MX_STORAGE_FORMAT": "safetensors",
    "MX_RUN": "run@1",
    "MX_CACHE_DIRECTORY": "/c",
    "MX_REFIT_STORE": "s3://b/p",
    "MX_REFIT_DEVICE_BYTES": "8GB",
    **{name: "77" for name in fields.VARIABLES if re.search("_PORT|_TIMEOUT|_SECS", name)},
    **{
        f"MX_{name.upper()}": "1" for name, field in mx.Settings.model_fields.items() if "bool" in str(field.annotation)
    },
}


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return mx.Settings()

    monkeypatch.setattr(fields, "_taken", set())
    return read


@pytest.mark.parametrize("form", ['"{}"', "'{}'", "\u201c{}\u201d", "{}\n", " {}\r\n", "\ufeff{}", '"{}"\r', "{}\xa0"])
def test_what_env_files_and_secrets_add_changes_no_setting(read, form):
    assert read(**dict.fromkeys(CLEAN, form.format(""))).model_fields_set == set()
    assert read(**CLEAN) == read(**{name: form.format(value) for name, value in CLEAN.items()})
    assert set(mx.Settings.model_fields) - read().model_fields_set == {"auth_token_path"}


@pytest.mark.parametrize(
    "placeholder", ["$(POD_IP)", "${X}", "${X:-1}", "$POD_IP", "{{ .Values.x }}", "<no value>", "null"]
)
def test_no_setting_takes_a_placeholder(monkeypatch, placeholder):
    for name in fields.VARIABLES:
        with monkeypatch.context() as patch, pytest.raises(SettingsError, match=f"{name}.* is a placeholder"):
            patch.setenv(name, placeholder)
            mx.Settings()


def test_a_placeholder_for_the_revision_turns_peers_off_and_does_not_stop_the_start(read):
    with pytest.raises(SettingsError, match=r"\$\(COMMIT\) is a placeholder"):
        read(MX_MODEL_REVISION="v1-$(COMMIT)")
    assert StorageSettings().model_revision


ACCEPTED = [
    ("stall_timeout", 90, ["90", "90s", "90 seconds", "1.5m", "1m30s", "1 min 30 sec", "90000ms", "9e+01", "0.025H"]),
    ("transfer_timeout", None, ["none", "OFF", "inf", "unlimited", "false", "disabled"]),
    ("wait_timeout", 0, ["0", "0s"]),
    ("tls_dir", os.path.expanduser("~/tls"), ["~/tls"]),
    ("require_peers", True, ["True", "yes", "Y", "ON", "1", "enabled"]),
    ("metrics_enabled", False, ["FALSE", "no", "off", "0", "disabled"]),
    ("metrics_port", 9401, [":9401", "9401/TCP", "9401.0"]),
    ("worker_grpc_port", 0, ["tcp://10.0.0.1:6555", "tcp://[fd00::1]:6555"]),
    ("log_level", "WARNING", ["warn", "Warning", "30"]),
    ("log_level", "DEBUG", ["trace", "all", "NOTSET"]),
    ("log_level", "CRITICAL", ["critical", "FATAL", "off"]),
    ("max_upload_rate", 500 << 20, ["500Mi", "500Mi/s", "500 MiB/s", "524288000", "5.24288e+08"]),
    ("max_upload_rate", 125_000_000, ["1Gbps", "1 gbit/s", "1000Mbit", "125MBps", "125 MB/sec", "125 MB / s"]),
    ("max_upload_rate", 0, ["0", "none", "off", "false"]),
    ("worker_host", "10.0.0.1", ["10.0.0.1,fd00::1", "10.0.0.1 fd00::1 ", "10.0.0.1/24"]),
    ("worker_host", "fd00::1", ["fd00::1,10.0.0.1", "[fd00::1]"]),
    (
        "labels",
        {"topology.kubernetes.io/zone": "a"},
        ["topology.kubernetes.io/zone=a,rack=", "topology.kubernetes.io/zone = a,"],
    ),
    ("labels", {"z": "a", "r": "1"}, ["z=a r=1", "z=a;r=1", 'z="a"\nr="1"', '{"z": "a", "r": 1}', "z=a, r=1, z=a"]),
    ("labels", {"zone": "us east"}, ["zone=us east"]),
    ("labels", {}, ["zone=", 'zone=""', "{}"]),
    ("rdma_nic_pin", "mlx5_0,mlx5_1:1", ["mlx5_0 mlx5_1:1", "mlx5_0, mlx5_1:1,", "=mlx5_0,mlx5_1:1"]),
    ("rdma_nic_pin", "auto", ["AUTO", "true"]),
    ("rdma_nic_pin", "", ["off", "no", "none"]),
    ("service_accounts", "a:b,c:d", ["a/b c/d", "system:serviceaccount:a:b,\nc:d,", '["a:b", "c:d"]', "[a:b c:d]"]),
    ("model_uri", "s3://Bucket/Model", ["S3://Bucket/Model"]),
]


@pytest.mark.parametrize(("field", "value", "texts"), ACCEPTED, ids=[row[0] for row in ACCEPTED])
def test_spellings(read, field, value, texts):
    name = "MX_TOPOLOGY" if field == "labels" else f"MX_{field.upper()}"
    assert {text: getattr(read(**{name: text}), field) for text in texts} == dict.fromkeys(texts, value)


def test_values_as_python_writes_them(tmp_path):
    given = {"stall_timeout": datetime.timedelta(minutes=1), "log_level": logging.ERROR, "topology": {"zone": "a"}}
    settings = mx.Settings(tls_dir=tmp_path, wait_timeout=None, **given)
    assert (settings.stall_timeout, settings.log_level, settings.labels) == (60, "ERROR", {"zone": "a"})
    assert settings.tls_dir == str(tmp_path) and mx.Settings(**dict(settings)) == settings


@pytest.mark.parametrize(
    ("address", "texts"),
    [
        (("registry", 9, False), ["dns:///registry:9", "dns://registry:9", "dns:registry:9", "DNS:///registry:9/"]),
        (
            ("registry", 9, False),
            ["dns:/registry:9", "grpc://registry:9", "HTTP://registry:9", "passthrough:///registry:9"],
        ),
        (("registry", 9, True), ["HTTPS://registry:9", "grpcs://registry:9"]),
        (("10.0.0.1", 8001, False), ["tcp://10.0.0.1:8001", "ipv4:10.0.0.1:8001", "dns:///10.0.0.1"]),
        (("fd00::1", 8001, False), ["ipv6:[fd00::1]:8001", "dns:///[fd00::1]", "fd00::1"]),
        (("mx.prod.svc.cluster.local.", 8001, False), ["mx.prod.svc.cluster.local."]),
        (("dns", 9, False), ["dns:9"]),
        (("unix", 9, False), ["unix:9"]),
    ],
)
def test_addresses(address, texts):
    assert {text: Address.parse(text) for text in texts} == dict.fromkeys(texts, address)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("MX_SERVER_ADDRESS", "fd00::1:8001", "write [fd00::1]:8001, or [fd00::1:8001]"),
        ("MX_SERVER_ADDRESS", "dns://10.0.0.10/registry:9", "a DNS server cannot be named"),
        ("MX_SERVER_ADDRESS", "ipv4:10.0.0.1:9,10.0.0.2:9", "a name that resolves to all"),
        ("MX_SERVER_ADDRESS", "unix:/run/mx.sock", "unix: addresses are not supported"),
        ("MX_SERVER_ADDRESS", "xds:///registry", "xds: addresses are not supported"),
        ("MX_SERVER_ADDRESS", "registry.$(NAMESPACE):9", "$(NAMESPACE) is a placeholder"),
        ("MX_TOPOLOGY", "rack=1,zone=$ZONE", "$ZONE is a placeholder"),
        ("MX_WORKER_HOST", "10.0.0.1 172.17.0.1", "several hosts"),
        ("MX_WORKER_HOST", "[::]", "at which other hosts reach this one"),
        ("MX_MAX_UPLOAD_RATE", "10G", "write 10GB/s or 10Gbit/s"),
        ("MX_MAX_UPLOAD_RATE", "500mb/s", "write 500MB/s or 500Mbit/s"),
        ("MX_MAX_UPLOAD_RATE", "0.5", "at least one byte"),
        ("MX_STALL_TIMEOUT", "1,500", "a comma may mean"),
        ("MX_TRANSFER_TIMEOUT", "0s", "at once or never"),
        ("MX_WAIT_TIMEOUT", "1h30", "such as 1.5s"),
        ("MX_WAIT_TIMEOUT", "1e999", "at most 1,000,000"),
        ("MX_METRICS_PORT", "0.0.0.0:9401", "without a host"),
        ("MX_TOPOLOGY", "zone=a,zone=b", "zone has two values"),
        ("MX_TOPOLOGY", "zone=a # the first", "comment"),
        ("MX_TRUSTED_NETWORK", "maybe", "true or false"),
        pytest.param("MX_WAIT_TIMEOUT", "1s" * 50_000, "at most 16,384 characters", id="long"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(read, name, text, cause):
    with pytest.raises(SettingsError, match=f"^{name}.* is invalid: .*{re.escape(cause)}"):
        read(**{name: text})


@given(st.text("019.,:=/[]{}\"' -+_eEsmGiB$()\n\u0663\xb2", max_size=12))
@pytest.mark.slow
def test_any_text_gives_usable_settings_or_a_message(text):
    for field in mx.Settings.model_fields:
        try:
            settings = mx.Settings(**{field: text})
        except SettingsError as error:
            assert re.search("expected|should be|write|placeholder|several|two values|needs|not supported", str(error))
        else:
            assert isinstance(settings.labels, dict) and hash(settings) == hash(mx.Settings(**{field: text}))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("MX_TRANSPROT", "Did you mean MX_TRANSPORT?"),
        ("MX_SERVER_ADRESS", "Did you mean MX_SERVER_ADDRESS?"),
        ("MX_TOKEN", "Did you mean MX_AUTH_TOKEN?"),
        ("MX_HEARTBEAT_INTERVAL", "Did you mean MX_HEARTBEAT_INTERVAL_SECS?"),
        ("MX_LOGLEVEL", "Did you mean MX_LOG_LEVEL?"),
        ("MODELEXPRESS_URL", "Did you mean MODEL_EXPRESS_URL?"),
        ("MX-TLS-DIR", "Did you mean MX_TLS_DIR?"),
        ("MX_QQQ", "is not a setting, and is ignored."),
        ("MX_METADATA_PORT", "Use MX_WORKER_DATA_PORT."),
    ],
)
def test_a_name_that_does_nothing_is_one_warning_without_its_value(read, caplog, name, advice):
    for _ in range(2):
        mx.Peer(read(**{name: "hunter2"})).close()
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.WARNING and text.startswith(name) and text.endswith(advice) and "hunter2" not in text


def test_upstreams_tuning_is_one_line_of_information(read, caplog):
    caplog.set_level(logging.INFO)
    read(MX_POOL_REG="1", MX_VMM_ARENA="1")
    ((_, level, text),) = caplog.record_tuples
    assert level == logging.INFO and "MX_POOL_REG, MX_VMM_ARENA" in text


@pytest.mark.parametrize(
    "service", ["MX", "MX_METRICS", "MX_SERVER", "MX_WORKER_DATA", "MODEL_EXPRESS_SERVER", "MODELEXPRESS"]
)
def test_what_kubernetes_sets_for_a_service_counts_for_nothing(read, caplog, service):
    caplog.set_level(logging.DEBUG)
    links = {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_GRPC": "80", "PORT": "tcp://10.0.0.1:80"}
    links |= {"PORT_80_TCP": "tcp://10.0.0.1:80", "PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_PORT": "80"}
    assert not read(**{f"{service}_{name}": value for name, value in links.items()}).model_fields_set
    assert not caplog.records


def test_a_name_in_lower_case_or_after_a_byte_order_mark_counts(read, caplog):
    settings = read(**{"mx_transport": "tcp", "\ufeffMX_RUN": "a", "MX_TLS_DIR": "/exact", "mx_tls_dir": "/other"})
    assert (settings.transport, settings.run, settings.tls_dir) == ("tcp", "a", "/exact") and not caplog.records


def test_a_command_warns_on_standard_error(registry):
    done = run_command("sources", "--json", env={"MX_TRANSPROT": "tcp"})
    assert done.returncode == 0 and done.stderr.count("Did you mean MX_TRANSPORT?") == 1 and "MX_" not in done.stdout


def test_the_store_as_an_env_file_names_it(read, caplog, valkey):
    read(REDIS_URL=f'"REDIS://127.0.0.1:{valkey.port}/"\r')
    assert _url_from_environment() == "memory://" and "set MX_METADATA_BACKEND=redis" in caplog.text
    settings = read(MX_METADATA_BACKEND="'Valkey'")
    for url in (_url_from_environment(), f"127.0.0.1:{valkey.port}", f"tcp://127.0.0.1:{valkey.port}"):
        assert asyncio.run(is_usable(open_store(url, settings)))


async def is_usable(store):
    try:
        return await store.secret(b"ours") == b"ours"
    finally:
        await store.close()


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["--host", "$(POD_IP)"], {}, "--host is invalid: $(POD_IP) is a placeholder"),
        (["--store", "redis://:$(PASSWORD)@127.0.0.1"], {}, "--store is invalid: $(PASSWORD) is a placeholder"),
        ([], {"MODEL_EXPRESS_SECURITY_MODE": "enforce", "MX_TRUSTED_NETWORK": "1"}, "MX_SERVICE_ACCOUNTS"),
    ],
)
@pytest.mark.slow
def test_the_registry_refuses_to_start(arguments, env, cause):
    done = run_command("serve", "--port", "0", *arguments, env=env)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
