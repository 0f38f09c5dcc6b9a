"""Compile caches with no engine. Triton is real; the other libraries' folders are made up in their layouts."""

import collections
import logging
import os
import re
import signal
import struct

import pytest
import torch

import modelexpress as mx
from modelexpress import limits
from modelexpress.caches import archive, exchange, install, scan
from modelexpress.caches.host import Host
from modelexpress.caches.kinds import KINDS, kind_named
from modelexpress.engines.caches import Description
from modelexpress.engines.process import EngineProcess
from modelexpress.errors import CacheError
from modelexpress.identity.source import Framework
from modelexpress.pull.progress import PullProgress
from modelexpress.wire.artifacts_pb2 import CacheIndex
from tests.support.processes import ROOT, finish_all, fork_command, wait_until

pytestmark = pytest.mark.compile_cache

AOT = "engine/torch_compile_cache/torch_aot_compile/abc"
FINISHED = {
    f"{AOT}/rank_0_0/model": "graph",
    f"{AOT}/inductor_cache/xy/xyz.main.so": "code" * 800_000,
    "engine/flashinfer_autotune_cache/0.7/90a/key/autotune_configs.json": "{}",
    "engine/deep_gemm/cache/kernel.gemm.1/kernel.cubin": "cubin",
    "engine/deep_gemm/cache/kernel.gemm.1/kernel.cu": "source",
    "home/.cache/flashinfer/cubins/a/b.cubin": "downloaded",
    f"home/.tilelang/cache/0.1/kernels/{'e' * 64}/kernel_lib.so": "tile",
    "cute/cute_dsl_1.mlir": "",
    "home/.cache/flashinfer/0.7/90a/cached_ops/gemm_sm90_cute_dsl/meta.json": "{}",
    "home/.cache/flashinfer/0.7/90a/cached_ops/gemm_sm90_cute_dsl/kernel.o": "object",
    "home/.cache/flashinfer/autotune/v2/tactics.json": "{}",
    "home/.cache/sglang/jit/norm/key/deps-1/norm.so": "library",
    "home/.triton/cache/KERNEL/__grp__add.json": "{}",
    "home/.triton/cache/LAUNCHER/launcher.so": "library",
    "inductor/fxgraph/ab/key/entry": "graph",
    "fa/key/kernel.o": "object",
    "engine/cute_aot/kernel.so": "library",
    "engine/flashinfer/autotune/0.7/rank.json": "{}",
}
UNFINISHED = {
    f"{AOT}/rank_0_0/model.77.tmp": "half",
    f"{AOT}/inductor_cache/locks/xyz.lock": "",
    "engine/torch_compile_cache/torch_aot_compile/another_model/rank_0_0/model": "unused",
    "engine/deep_gemm/cache/kernel.gemm.2/kernel.cu": "no cubin yet",
    "engine/deep_gemm/tmp/1-2/kernel.cubin": "half",
    "home/.cache/flashinfer/0.7/90a/cached_ops/building/build.ninja": "no library yet",
    "home/.tilelang/cache/0.1/.staging/x/kernel_lib.so": "half",
    "home/.cache/sglang/jit/norm/key/.staging-1/norm.so": "half",
    f"{AOT}/rank_1_0/device_index": "no graph yet",
    "home/.triton/cache/COMPILING/add.ttir": "no group yet",
    "inductor/triton/0/COMPILING/add.ttir": "no group yet",
    "inductor/precompiled_headers/x.h.gch": "large",
}
NINJA = {"home/.cache/flashinfer/0.7/90a/cached_ops/op/op.so": "library"}


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_text(errors="replace") for path in paths}
    return {name: text for name, text in found.items() if "modelexpress" not in name}


class Rank:
    """A process on the host whose folders are under `folder`."""

    def __init__(self, folder, slot="0_0", key="a", engine=Framework.VLLM, **settings):
        os.environ.update(HOME=f"{folder}/home", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        os.environ["TRITON_HOME"] = f"{folder}/home"  # Triton reads HOME once, and vLLM's tests preload it.
        os.environ.update(CUTE_DSL_CACHE_DIR=f"{folder}/cute", FLASH_ATTENTION_CUTE_DSL_CACHE_DIR=f"{folder}/fa")
        exchange._QUIET_SECONDS, exchange._FIRST_DELAY = 0.1, 0.2
        self.lines, handler = [], logging.Handler()
        handler.emit = lambda record: self.lines.append(record.getMessage())
        logging.getLogger("modelexpress").addHandler(handler)
        logging.getLogger("modelexpress").setLevel(logging.INFO)
        self.folder, self.caches = folder, EngineProcess().caches
        self.settings = mx.Settings(**{"artifact_transfer": True, "transport": "tcp", **settings})
        model = mx.SourceIdentity(model_name="model", backend_framework=engine.value)
        self.description = Description(model, {"setting": key}, folder / "engine", slot, torch.device("cpu"))

    def install(self):
        self.caches.install(lambda: self.settings, lambda: self.description)
        return "\n".join(self.lines)

    def warm_up(self):
        self.caches.used.add(str(self.folder / AOT))
        self.caches.warmed_up()

    def shared(self):
        return sum(line.startswith("caches shared") for line in self.lines)

    def run(self, function, *args):
        return function(self, *args)


@pytest.fixture
def source(registry, spawn, tmp_path):
    def source(files=FINISHED, name="source", sets=2, **options):
        plant(tmp_path / name, files)
        rank = spawn(Rank, tmp_path / name, **options)
        rank.install()
        rank.warm_up()
        wait_until(lambda: rank.shared() >= sets)
        return rank

    return source


def test_every_kind_arrives_and_only_finished_files_do(source, spawn, tmp_path):
    plant(tmp_path, {"secret/key": "secret"})
    (tmp_path / "source/cute").mkdir(parents=True)
    (tmp_path / "source/cute/file").symlink_to(tmp_path / "secret/key")
    (tmp_path / "source/cute/folder").symlink_to(tmp_path / "secret")
    source(FINISHED | UNFINISHED | NINJA)
    log = spawn(Rank, tmp_path / "target").install()
    assert log.count("caches installed") == 2 and files_in(tmp_path / "target") == FINISHED
    # These two have tests of their own.
    assert {kind.name for kind in KINDS} - set(re.findall(r"[=,]([\w.-]+):\d", log)) == {"flashinfer", "sglang-compile"}
    assert "compile caches on 1 host(s)" in fork_command("sources").stdout


def test_sglangs_one_graph_folder_gains_entries(source, spawn, tmp_path):
    folder = "engine/torch_compile_cache/key/rank_0_0"
    theirs = {f"{folder}/inductor_cache/ab/theirs.py": "", f"{folder}/triton_cache/KERNEL/__grp__add.json": "{}"}
    source(theirs | {f"{folder}/triton_cache/COMPILING/add.ttir": ""}, sets=1, engine=Framework.SGLANG)
    plant(tmp_path / "target", ours := {f"{folder}/inductor_cache/ab/ours.py": ""})
    spawn(Rank, tmp_path / "target", engine=Framework.SGLANG).install()
    assert files_in(tmp_path / "target") == theirs | ours


def test_vllms_index_of_graphs_names_the_new_folder(source, spawn, tmp_path):
    index, text = f"{AOT}/rank_0_0/backbone/vllm_compile_cache.py", "{{0: ('key', '{}/" + AOT + "/graph')}}"
    source({index: text.format(tmp_path / "source")}, sets=1)
    spawn(Rank, tmp_path / "target").install()
    assert files_in(tmp_path / "target") == {index: text.format(tmp_path / "target")}


def test_one_unusable_folder_does_not_cost_the_others(source, spawn, tmp_path):
    source()
    plant(tmp_path / "target", blocker := {"home": "a file"})
    assert "cannot write to the triton cache" in spawn(Rank, tmp_path / "target").install()
    assert files_in(tmp_path / "target") == {n: text for n, text in FINISHED.items() if "home/" not in n} | blocker


def test_a_target_follows_a_source_whose_caches_grow_during_the_pull(source, spawn, tmp_path):
    serving = source({"cute/large": "x" * 6_000_000}, sets=1, max_upload_rate="1MB/s")
    target = spawn(Rank, tmp_path / "target")
    target.begin("install")
    wait_until(lambda: serving.run(pulling))
    (tmp_path / "source/cute/large").unlink()
    plant(tmp_path / "source", late := {"cute/late": ""})
    serving.run(look_again)
    assert "caches installed" in target.finish() and files_in(tmp_path / "target") == late


def look_again(rank):
    rank.caches._exchanges[1]._refresh()


@pytest.mark.slow
def test_a_rank_that_started_without_its_registry_shares_later(start_registry, spawn, tmp_path):
    env = {"MX_AUTH_TOKEN": "t"}
    (first := start_registry(env=env)).kill()
    plant(tmp_path / "source", files := {"cute/kernel": ""})
    source = spawn(Rank, tmp_path / "source", server_address=first.address, auth_token="t")
    assert source.install().count("caches not installed") == 1
    start_registry(port=first.port, env=env)
    source.warm_up()
    wait_until(source.shared)
    spawn(Rank, tmp_path / "target", server_address=first.address, auth_token="t").install()
    assert files_in(tmp_path / "target") == files


@pytest.mark.slow
def test_what_ninja_built_goes_only_to_the_same_path_and_keeps_its_time(source, spawn, tmp_path):
    source(NINJA, sets=1)
    (name,) = NINJA
    built = (tmp_path / "source" / name).stat().st_mtime_ns
    (tmp_path / "source").rename(tmp_path / "another host")
    spawn(Rank, tmp_path / "source").install()
    assert files_in(tmp_path / "source") == NINJA and (tmp_path / "source" / name).stat().st_mtime_ns == built


def compile_with_triton(rank):
    """Whether it came from the cache. Triton compiles for a GPU without having one."""
    import triton
    from triton.backends.compiler import GPUTarget

    from tests.data.kernel import add_one

    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **details: hits.append(cache_hit)
    triton.compile(triton.compiler.ASTSource(add_one, {"values": "*fp32"}), target=GPUTarget("cuda", 90, 32))
    return hits


@pytest.mark.slow
def test_triton_uses_a_cache_from_another_root(registry, spawn, tmp_path):
    first, second = spawn(Rank, tmp_path / "sôurce"), spawn(Rank, tmp_path / "target")
    first.install()
    assert first.run(compile_with_triton) == [False]
    first.warm_up()
    wait_until(first.shared)
    (tmp_path / "sôurce/home").rename(tmp_path / "gone")
    second.install()
    assert second.run(compile_with_triton) == [True]


@pytest.mark.slow
def test_another_setting_takes_only_the_libraries_caches(source, spawn, tmp_path):
    source()
    assert "differs in extra_parameters.setting (b here, a there)" in spawn(Rank, tmp_path / "t", key="b").install()
    assert files_in(tmp_path / "t").keys() == {
        n for n in FINISHED if AOT not in n and not re.match("engine/flashinfer", n)
    }


@pytest.mark.slow
def test_a_local_entry_is_kept_and_a_local_link_is_not_followed(source, spawn, tmp_path):
    source()
    local = {f"{AOT}/rank_0_0/other": "ours", "cute/cute_dsl_1.mlir": "ours"}
    plant(tmp_path / "target", local)
    (tmp_path / "outside").mkdir()
    (tmp_path / "target" / AOT / "inductor_cache").symlink_to(tmp_path / "outside")
    spawn(Rank, tmp_path / "target").install()
    assert files_in(tmp_path / "target") == {n: text for n, text in FINISHED.items() if AOT not in n} | local
    assert not files_in(tmp_path / "outside")


def count_busy_looks(rank):
    rank.busy_looks, is_idle = collections.Counter(), Host.is_idle

    def look(host):
        rank.busy_looks[host] += not (idle := is_idle(host))
        return idle

    Host.is_idle = look


def sets_held_back(rank):
    return sum(looks >= 10 for looks in list(rank.busy_looks.values()))


@pytest.mark.slow
def test_one_rank_of_a_host_installs_and_one_shares_once_all_have_warmed_up(source, spawn, tmp_path):
    first = source()
    ranks = [spawn(Rank, tmp_path / "target", f"{rank}_0") for rank in (4, 5, 6)]
    assert "".join(finish_all([rank.begin("install") for rank in ranks])).count("caches installed") == 2
    first.kill()
    for rank in ranks[:2]:
        rank.run(count_busy_looks)
        rank.warm_up()
    wait_until(lambda: sum(rank.run(sets_held_back) for rank in ranks[:2]) == 2)
    assert not any(rank.shared() for rank in ranks)
    ranks[2].kill()
    wait_until(lambda: sum(rank.shared() for rank in ranks[:2]) == 2)
    sharer, other = sorted(ranks[:2], key=lambda rank: -rank.shared())
    sharer.kill()
    wait_until(lambda: other.shared() == 2)


@pytest.mark.slow
def test_a_rank_takes_the_host_that_has_its_own_files_and_later_kernels_too(source, spawn, tmp_path):
    for slot in ("0_0", "1_0", "2_0"):
        host = source({f"{AOT}/rank_{slot}/model": slot}, name=slot, sets=1, slot=slot)
    plant(tmp_path / "2_0", {f"{AOT}/inductor_cache/late.py": "late"})
    wait_until(lambda: host.shared() == 2)
    spawn(Rank, tmp_path / "target", "2_0").install()
    assert {f"{AOT}/rank_2_0/model", f"{AOT}/inductor_cache/late.py"} <= files_in(tmp_path / "target").keys()


def die_after_calls(rank, owner, name, count):
    module = {"os": os, "pull": PullProgress}[owner]
    original, calls = getattr(module, name), iter(range(count))

    def call_or_die(*args, **kwargs):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(module, name, call_or_die)


@pytest.mark.slow
@pytest.mark.parametrize(
    "moment", [("pull", "verify", 1), ("os", "utime", 3), ("os", "rename", 2), ("os", "rename", 6)], ids=str
)
def test_a_target_killed_midway_leaves_no_partial_entry(moment, source, spawn, tmp_path):
    source()
    target = spawn(Rank, tmp_path / "target")
    target.run(die_after_calls, *moment)
    target.begin("install").process.join(20)
    assert target.process.exitcode == -signal.SIGKILL
    left = files_in(tmp_path / "target")
    assert left.items() < FINISHED.items() and sum("kernel.gemm.1" in name for name in left) in (0, 2)

    for staging in (tmp_path / "target").rglob(".modelexpress-*"):
        os.utime(staging, (0, 0))
    spawn(Rank, tmp_path / "target").install()
    assert files_in(tmp_path / "target") == FINISHED and not list((tmp_path / "target").rglob(".modelexpress-*"))


@pytest.mark.parametrize("steps", range(4))
def test_an_entry_of_several_files_appears_at_once(steps, tmp_path, monkeypatch):
    plant(tmp_path / "source", {f"{entry}/{name}": "" for entry in "abcd" for name in ("x", "y", "__grp__x")})
    triton = kind_named("triton")
    caches, allowed = (
        archive.unpack(archive.pack(list(scan.entries(triton, tmp_path / "source"))).buffer),
        iter(range(steps)),
    )

    def limited(call):
        return lambda *args: call(*args) if next(allowed, None) is not None else os.stat("")

    monkeypatch.setattr(os, "rename", limited(os.rename))
    monkeypatch.setattr(os, "link", limited(os.link))
    with pytest.raises(CacheError):
        install.install(caches, {triton: tmp_path / "target"})
    assert [len(list(entry.iterdir())) for entry in (tmp_path / "target").iterdir()] == [3] * steps


def keep_writing(rank):
    """The file grows between any two looks at it."""
    look = exchange.Exchange._look

    def write_and_look(self):
        with open(rank.folder / "cute/growing", "a") as file:
            file.write("x")
        return look(self)

    exchange.Exchange._look = write_and_look


def test_a_file_that_is_still_being_written_and_unused_graphs_are_left_out(registry, spawn, tmp_path):
    plant(tmp_path / "source", {"cute/done": "", "cute/growing": "", f"{AOT}x/rank_0_0/model": ""})
    source = spawn(Rank, tmp_path / "source")
    source.install()
    source.run(keep_writing)
    source.warm_up()
    wait_until(source.shared)
    spawn(Rank, tmp_path / "target").install()
    assert list(files_in(tmp_path / "target")) == ["cute/done"]


def flip_a_bit(rank):
    for each in rank.caches._exchanges:
        each._share.shard.weights.buffer[0] ^= 1


def pulling(rank):
    from modelexpress.serve import metrics

    return metrics.LEASES._value.get()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["killed", "corrupt"])
def test_a_bad_source_means_an_ordinary_compile(fault, source, spawn, tmp_path):
    serving, target = source(max_upload_rate="1MB/s"), spawn(Rank, tmp_path / "target")
    if fault == "corrupt":
        serving.run(flip_a_bit)
    target.begin("install")
    if fault == "killed":
        wait_until(lambda: serving.run(pulling))
        serving.kill()
    log = target.finish()
    assert log.count("caches not installed") == 2 and not files_in(tmp_path / "target")
    assert fault == "killed" or "failed its digest check" in log


def archive_of(*files, version=1, root="/cache", extra=b""):
    index = CacheIndex(version=version)
    index.caches.add(kind="triton", root=root, files=[{"path": path, "size": 1} for path in files])
    return memoryview(struct.pack("<Q", index.ByteSize()) + index.SerializeToString() + b"x" * len(files) + extra)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        *((archive_of("a/b", path), "does not stay inside") for path in ("../x", "/x", "a/../../x", "a//b", "", "a\0")),
        (archive_of("a", version=2), "format version 2"),
        (archive_of("a", root="/"), "is not the path of a cache"),
        (archive_of("a", extra=b"x"), "do not add up"),
        (archive_of("a", "a/b"), "cannot write"),
        (archive_of("a", "b", "c", "d"), "number of files is 4, and the limit is 3"),
        (memoryview(b"short"), "malformed"),
    ],
)
def test_a_bad_archive_installs_nothing(data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_FILES", 3)
    with pytest.raises(CacheError, match=message):
        install.install(archive.unpack(data), dict.fromkeys(KINDS, tmp_path / "in/cache"))
    assert not files_in(tmp_path)


def test_a_source_leaves_out_its_oldest_entries_to_stay_within_the_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CACHE_BYTES", (1 << 20) + 2500)
    plant(tmp_path, {f"{name}/k.so": "x" * 1000 for name in "abc"})
    os.utime(tmp_path / "b/k.so", (0, 0))
    triton = kind_named("triton")
    kept = archive.within_limits(scan.entries(triton, tmp_path))
    assert [entry.files[0].path for entry in kept] == ["a/k.so", "c/k.so"]
    plant(tmp_path, {"a/k.so": "y" * 1001})
    with pytest.raises(CacheError, match="changed while it was being read"):
        archive.pack(kept)


def test_a_target_refuses_an_archive_over_its_limit(source, spawn, tmp_path):
    source()
    target = spawn(Rank, tmp_path / "target")
    target.run(lower_the_limit)
    assert "and the limit is 1,000,000" in target.install() and not any(AOT in n for n in files_in(tmp_path / "target"))


def lower_the_limit(rank):
    limits.CACHE_BYTES = 1_000_000


def install_into(rank, data, roots):
    """Both have staged their files before either moves one."""
    merge = install._merge

    def merge_together(*args):
        (roots / f"ready-{os.getpid()}").touch()
        wait_until(lambda: len(list(roots.glob("ready-*"))) == 2)
        return merge(*args)

    install._merge = merge_together
    return install.install(archive.unpack(memoryview(data)), {kind: roots / kind.name for kind in KINDS})


def test_two_replicas_that_share_only_a_library_folder_install_at_once(spawn, tmp_path):
    files = {f"{n:03}/{name}": f"{n}" for n in range(300) for name in ("kernel.cubin", "__grp__kernel.json")}
    plant(tmp_path / "source", files)
    triton = kind_named("triton")
    data = archive.pack(list(scan.entries(triton, tmp_path / "source"))).buffer.tobytes()
    ranks = [spawn(Rank, tmp_path / name) for name in "ab"]
    added = finish_all([rank.begin("run", install_into, data, tmp_path / "shared") for rank in ranks])
    assert sum(counts["triton"] for counts in added) == 600 and files_in(tmp_path / "shared/triton") == files


def test_it_is_off_by_default_and_an_unusable_folder_is_only_a_warning(source, spawn, tmp_path):
    source()
    assert not mx.Settings().artifact_transfer
    assert spawn(Rank, tmp_path / "off", artifact_transfer=False).install() == "" and not (tmp_path / "off").exists()
    plant(tmp_path, {"blocked/engine": "a file"})
    assert "the cache folder is not usable" in spawn(Rank, tmp_path / "blocked").install()


# The address is reserved for documentation, and each test ends before anything would connect to it.
ELSEWHERE = "192.0.2.1"


@pytest.mark.parametrize(("ours", "registrys", "is_allowed"), [("", "", False), ("t", "", False), ("t", "t", True)])
def test_beyond_loopback_it_needs_a_token_that_the_registry_demands(
    ours, registrys, is_allowed, start_registry, spawn, tmp_path
):
    address = start_registry(env={"MX_AUTH_TOKEN": registrys}).address
    log = spawn(Rank, tmp_path, server_address=address, auth_token=ours, worker_host=ELSEWHERE).install()
    assert ("no source has this id" in log, "only with MX_AUTH_TOKEN" in log) == (is_allowed, not is_allowed)


def narrow_this_host(rank):
    from modelexpress.registry.client import trust

    trust.is_this_host = lambda host: host == "127.0.0.1"


@pytest.mark.parametrize("trusted_network", [False, True])
def test_without_a_token_a_source_on_another_host_is_not_asked(source, spawn, tmp_path, trusted_network):
    """127.0.0.2 stands for another host."""
    source(worker_host="127.0.0.2")
    target = spawn(Rank, tmp_path / "target", trusted_network=trusted_network)
    target.run(narrow_this_host)
    assert target.install().count("another host, which needs a token") == 2 and not files_in(tmp_path / "target")


def test_a_relay_leaves_the_swarm_when_it_stops_serving(source, spawn, tmp_path):
    source()
    assert "caches installed" in spawn(Rank, tmp_path / "relay").install()
    third = spawn(Rank, tmp_path / "third")
    third.run(record_upstreams)
    assert third.install().count("caches installed") == 2 and len(third.run(upstreams)) == 2


def record_upstreams(rank):
    from modelexpress.pull.loop import Pull

    rank.upstreams, connect = set(), Pull._connect
    Pull._connect = lambda pull, workers: (rank.upstreams.update(w.worker_id for w in workers), connect(pull, workers))


def upstreams(rank):
    return rank.upstreams


def test_an_archive_of_format_1_installs(tmp_path):
    """The release that introduced the format wrote this file."""
    caches = archive.unpack(memoryview((ROOT / "tests/data/cache-archive-v1").read_bytes()))
    install.install(caches, {kind_named("triton"): tmp_path})
    assert files_in(tmp_path) == {"KERNEL/add.cubin": "cubin\n", "KERNEL/__grp__add.json": "{}\n"}
