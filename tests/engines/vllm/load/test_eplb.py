"""Sources whose experts vLLM's own code rearranges.

vLLM refuses EPLB on a CPU, so it is switched on after the config's checks, and nothing here generates with it.
"""

import functools
import random
import re
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import vllm
import xxhash
from vllm.distributed import get_ep_group
from vllm.distributed.elastic_ep.elastic_execute import ElasticEPScalingExecutor
from vllm.distributed.eplb import eplb_state, rebalance_execute
from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
from vllm.distributed.utils import stateless_init_torch_distributed_process_group

from modelexpress.engines.process import process
from modelexpress.engines.vllm import plugin
from modelexpress.engines.vllm.identity.facts import PER_RANK
from modelexpress.load.vote import Ballot, Verdict, gather, vote
from tests.engines.vllm.checkpoints import EXPERTS, sealed_and_weightless
from tests.engines.vllm.loading import Loading, outputs
from tests.support.processes import free_port

pytestmark = [pytest.mark.vllm, pytest.mark.generates]

LAYERS = 2
DP2_EP = {"flags": ["--enable-expert-parallel"], "data_parallel_size": 2}


def with_eplb(redundant, config):
    config.parallel_config.enable_eplb = True
    config.parallel_config.eplb_config.num_redundant_experts = redundant


class Balanced(Loading):
    def expert_weights(self):
        return [list(layer.get_expert_weights()) for layer in self.model.moe_layers]

    def rearrange(self, new, rank_mapping=None, *, by_layer=False):
        """`by_layer` takes the steps of asynchronous EPLB."""
        torch.accelerator.current_stream = lambda: types.SimpleNamespace(synchronize=lambda: None)
        group, weights, new = get_ep_group(), self.expert_weights(), torch.tensor(new)
        first = [[slot % EXPERTS for slot in range(len(weights[0][0]) * group.world_size)]] * LAYERS
        old, self.placed = vars(self).get("placed", torch.tensor(first)), new
        buffers, communicator = (
            list(map(torch.empty_like, weights[0])),
            TorchDistGlooStagedEplbCommunicator(group.cpu_group),
        )
        if not by_layer:
            rebalance_execute.rearrange_expert_weights_inplace(
                old, new, weights, buffers, group.cpu_group, communicator, rank_mapping=rank_mapping
            )
        for layer in range(LAYERS) if by_layer else ():
            moved = rebalance_execute.transfer_layer(
                old[layer], new[layer], weights[layer], buffers, group.cpu_group, communicator
            )
            eplb_state.move_from_buffer(weights[layer], buffers, moved, new[layer].numpy(), group.rank_in_group)

    def rearrange_during_pulls(self, times, slots):
        """Each time, it waits until a rank has a reader. Returns how many times that was."""
        (share,), rng, deadline = process._shares, random.Random(0), time.monotonic() + 150
        for number in range(times):
            while not sum(map(int, self.gather(share._offer.leases.is_being_read))):
                if sum(map(int, self.gather(time.monotonic() > deadline))):
                    return number
                time.sleep(0.002)
            maps = [[*range(EXPERTS), *rng.choices(range(EXPERTS), k=slots - EXPERTS)] for _ in range(LAYERS)]
            self.rearrange([rng.sample(experts, slots) for experts in maps], by_layer=number % 2 == 1)
            time.sleep(rng.random() / 15)
        return times

    def gather(self, value):
        values = [None] * get_ep_group().world_size
        torch.distributed.all_gather_object(values, value, group=get_ep_group().cpu_group)
        return values

    def state(self):
        digests = {
            name: xxhash.xxh3_64_hexdigest(tensor.float().numpy()) for name, tensor in self.model.state_dict().items()
        }
        return digests, outputs(self.model)

    def state_of_a_new_load(self):
        self.unload()
        self.load_again()
        return self.state()


class Joiner(Balanced):
    """Goes through vLLM's own entry for a rank that joins. The worker around it is a stand-in."""

    def load(self):
        def load_model(load_dummy_weights):
            self.config.load_config.load_format = "dummy"
            self.model = Loading.load(self)

        plugin.register()
        worker = type("Worker", (), {"vllm_config": self.config, "load_model": staticmethod(load_model)})()
        worker.model_runner = types.SimpleNamespace(get_model=lambda: self.model)
        ElasticEPScalingExecutor(worker).execute("load_model")
        return self.model

    def receive(self, rows, experts):
        """vLLM's own last step of a move, with rows that the test has carried over from another rank."""
        slots, numbers = len(experts), torch.tensor(experts).numpy()
        nothing = numbers < 0
        moved = rebalance_execute.TransferMetadata(
            nothing, nothing, ~nothing, slots, numbers, numbers.argsort().argsort()
        )
        for weights, buffers in zip(self.expert_weights(), rows, strict=True):
            buffers = [torch.from_numpy(buffer).view(weights[0].dtype) for buffer in buffers]
            rebalance_execute.move_from_buffer(weights, buffers, moved, numbers, 0)


def rows_of(rank):
    return [[rows.view(torch.int16).numpy().copy() for rows in layer] for layer in rank.expert_weights()]


@pytest.fixture
def folders(checkpoint, tmp_path):
    return sealed_and_weightless(checkpoint("moe"), tmp_path)


def test_no_target_keeps_a_wrong_expert_through_200_rearrangements(folders, registry, start):
    full, bare = folders
    plain = start(full, Balanced, wait=False, load_format="auto")
    source = start(full, Balanced, edit=functools.partial(with_eplb, 4), env={"MX_MAX_UPLOAD_RATE": "2e7"}, **DP2_EP)
    target, expected = start(bare, Balanced), plain.state()
    with ThreadPoolExecutor(1) as pool:
        moving, loads = pool.submit(source.rearrange_during_pulls, 200, EXPERTS + 4), 0
        while not moving.done():
            assert target.state_of_a_new_load() == expected
            loads += 1
    assert moving.result() == [200, 200] and loads > 1
    assert all("origin=peer" in line and "transport=nixl " in line for line in target.log()[0])
    # The check that follows a warm-up or a sleep goes by the experts that it holds now.
    source.call_worker("compile_or_warm_up_model")
    assert all(len(lines) == 1 for lines in source.log()), source.log()


def in_the_family_of_an_engine(config):
    with_eplb(2, config)
    config.parallel_config.worker_cls = "vllm.v1.worker.gpu_worker.Worker"


def test_targets_with_and_without_eplb_load_from_a_rearranged_source(folders, registry, start):
    full, bare = folders
    balanced = {"edit": in_the_family_of_an_engine, **DP2_EP}
    plain, engine = (
        start(full, Balanced, wait=False, load_format="auto", **balanced),
        start(full, wait=False, load_format="auto"),
    )
    source = start(full, Balanced, **balanced)
    source.rearrange([[7, 7, 1, 0, 3, 2, 6, 5, 4, 0], [4, 5, 6, 7, 2, 0, 1, 2, 3, 3]])
    target = start(bare, Balanced, **balanced)
    assert target.state() == plain.state()
    # The copy has learnt the digests of all its replica's experts too.
    source.kill()
    target.rearrange([[7, 6, 5, 4, 3, 2, 1, 0, 7, 7]] * LAYERS)
    assert start(bare).answers() == engine.answers()


def test_a_source_goes_on_sharing_after_it_has_shrunk(folders, registry, start):
    full, bare = folders
    plain = start(full, Balanced, wait=False, load_format="auto")
    source = start(full, Balanced, edit=functools.partial(with_eplb, EXPERTS), **DP2_EP)
    source.rearrange([[0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2] * LAYERS)
    source.rearrange([[3, 7, 2, 6, 1, 5, 0, 4]] * LAYERS, {0: 0, 1: -1})
    source.ranks[1].kill()
    assert start(bare, Balanced).state() == plain.state()


def marks_elastic_in_the_identity():
    """The real setting needs Ray and a GPU communicator before anything is loaded."""
    from modelexpress.engines.vllm.identity import derive

    derived = derive._derived_settings
    derive._derived_settings = lambda *arguments: derived(*arguments) | {"enable_elastic_ep": True}


def test_a_rank_that_joins_shares_the_experts_that_move_to_it(folders, registry, start):
    full, bare = folders
    plain = start(full, Balanced, wait=False, load_format="auto")
    options = {"edit": functools.partial(with_eplb, 0), "before": marks_elastic_in_the_identity, **DP2_EP}
    source = start(full, Balanced, **options)
    joiners = start(bare, Joiner, env={"VLLM_ELASTIC_EP_SCALE_UP_LAUNCH": "1"}, **options)
    joiners.ranks[0].receive(source.run(rows_of)[1], [4, 5, 6, 7])
    joiners.call_worker("compile_or_warm_up_model")
    source.ranks[1].kill()
    assert start(bare, Balanced).state() == plain.state()
    assert joiners.log() == [[], []]


def test_ranks_vote_and_gather_on_the_stateless_groups_of_elastic_ep():
    port = free_port()

    def take_part(rank):
        groups = [stateless_init_torch_distributed_process_group("127.0.0.1", port, rank, 2, "gloo")]
        return vote(groups, Ballot(Verdict(rank), f"from {rank}")), gather(groups, b"x" * 3 * rank)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(take_part, range(2))) == [(Ballot(Verdict.NO_SOURCE, "from 1"), [b"", b"xxx"])] * 2


def test_what_gpu_kernels_note_about_their_rank_is_left_out_of_signatures():
    """They cannot be built here, so their source is read. A name that is missed would keep EP sizes from sharing."""
    sources = Path(vllm.__file__).with_name("model_executor").glob("layers/fused_moe/experts/*.py")
    setting = re.compile(r"self\.(\w+) = [\w.]*\.(?:num_local_experts|[ed]p_rank|[ed]p_size)$", re.MULTILINE)
    names = {name for source in sources for name in setting.findall(source.read_text())}
    assert len(names) > 3
    assert not [name for name in names if not re.search(PER_RANK, f"moe_kernel.impl.fused_experts.{name}")]
