"""Ways in which a transfer has succeeded with the wrong weights, or a fallback has failed, in such systems."""

import dataclasses

import pytest
import torch
from torch import nn

import modelexpress as mx
from modelexpress.transport.nixl.link import NixlLink
from modelexpress.transport.tcp.link import TcpLink
from tests.support.workers import IDENTITY, Worker, fill, random_weights, same

each_transport = pytest.mark.parametrize("transport", ["tcp", "nixl"])


class RowMajor:
    def __init__(self, layer):
        self.inverse_scale = 1 / layer.scale.data

    def pack(self, weight):
        return weight

    unpack = pack


class Reversed(RowMajor):
    def pack(self, weight):
        return weight.flip(0)

    unpack = pack


class Model(nn.Module):
    """Post-processes as engines do: a helper object, a mirrored float, strided views and a packed weight."""

    def __init__(self, kernel=RowMajor, weight_name="weight"):
        super().__init__()
        self.register_buffer("rotary", torch.arange(512.0).cos(), persistent=False)
        self.kind = lambda: (kernel, weight_name)
        self.read(seed=0)

    def read(self, seed):
        kernel, name = self.kind()
        generator = torch.Generator().manual_seed(seed)
        self.scale = nn.Parameter(torch.rand(1, generator=generator) + 1)
        self.kernel = kernel(self)
        setattr(self, name, nn.Parameter(self.kernel.pack(torch.randn(2048, 512, generator=generator))))
        self.scale_float = self.scale.item()
        fused = torch.randn(4, 1024, generator=generator)
        self.w_uk, self.w_uv = (half.t() for half in fused.split(512, dim=1))
        return self

    def forward(self):
        weight = self.kernel.unpack(getattr(self, self.kind()[1]))
        return weight @ self.rotary * self.kernel.inverse_scale + self.scale_float + (self.w_uk * self.w_uv).sum()


def load(peer, model, seed=1):
    return peer.load(IDENTITY, rank=0, weights=model, fallback=lambda: model.read(seed))


@each_transport
def test_derived_tensors_floats_and_strided_views_arrive(registry, new_peer, transport):
    new_peer(transport=transport).share(IDENTITY, rank=0, weights=Model().read(1))
    target = Model()
    addresses = [target.weight.data_ptr(), target.w_uk.data_ptr()]
    assert load(new_peer(transport=transport), target).origin == "peer"
    assert torch.equal(target(), Model().read(1)())
    assert [target.weight.data_ptr(), target.w_uk.data_ptr()] == addresses
    assert target.w_uv.data_ptr() == target.w_uk.data_ptr() + 512 * 4


@pytest.mark.parametrize(
    ("source", "difference"),
    [
        ({"kernel": Reversed}, "kernel is RowMajor here and Reversed there"),
        ({"weight_name": "packed"}, "packed is absent"),
    ],
    ids=["same size, other packing", "renamed"],
)
def test_another_layout_is_refused_before_any_byte(registry, new_peer, source, difference):
    new_peer().share(IDENTITY, rank=0, weights=Model(**source).read(1))
    target = Model()
    with pytest.raises(mx.LoadError, match=difference):
        new_peer().load(IDENTITY, rank=0, weights=target)
    assert torch.equal(target(), Model()())

    report = load(new_peer(), target)
    assert report.origin == "storage" and difference in report.reason
    assert torch.equal(target(), Model().read(1)())


@each_transport
@pytest.mark.parametrize("tensor", ["weight", "rotary"])
@pytest.mark.slow
def test_a_flipped_bit_ends_in_a_correct_storage_load(registry, new_peer, transport, tensor):
    """The fallback replaces the half-filled parameters, and knows nothing of the rotary table."""
    source, target = Model().read(1), Model()
    spoiled = new_peer(transport=transport)
    spoiled.share(IDENTITY, rank=0, weights=source)
    getattr(source, tensor).data.view(-1).view(torch.int32)[-1] ^= 1 << 22
    report = load(new_peer(transport=transport), target)
    assert report.origin == "storage" and "failed its digest check" in report.reason
    assert torch.equal(target(), Model().read(1)())

    third = Model()
    assert load(new_peer(transport=transport), third).origin == "peer"
    assert torch.equal(third(), target())


@pytest.mark.parametrize(("transport", "link"), [("tcp", TcpLink), ("nixl", NixlLink)])
def test_a_transport_that_reports_done_but_wrote_nothing_is_caught(registry, new_peer, monkeypatch, transport, link):
    a, b = IDENTITY, dataclasses.replace(IDENTITY, revision="b")
    source, target, weights = new_peer(transport=transport), new_peer(transport=transport), random_weights(0)
    source.share(a, rank=0, weights=random_weights(1))
    source.share(b, rank=0, weights=random_weights(2))
    for identity, seed in [(a, 1), (b, 2)]:
        target.load(identity, rank=0, weights=weights)
        assert same(weights, random_weights(seed))
    monkeypatch.setattr(link, "read", lambda self, lane, pieces: (yield pieces))
    report = target.load(a, rank=0, weights=weights, fallback=lambda: fill(weights, 1))
    assert "failed its digest check" in report.reason and same(weights, random_weights(1))


def test_loading_over_shared_weights_withdraws_them_first(registry, new_peer):
    peer, weights = new_peer(), random_weights(1)
    peer.share(IDENTITY, rank=0, weights=weights)
    peer.load(dataclasses.replace(IDENTITY, revision="b"), rank=0, weights=weights, fallback=lambda: fill(weights, 2))
    with pytest.raises(mx.LoadError, match="no source"):
        new_peer().load(IDENTITY, rank=0, weights=random_weights(0))


@each_transport
def test_a_spoiled_source_costs_nothing_while_a_good_one_remains(registry, spawn, transport):
    good, spoiled, target = (spawn(Worker, transport=transport) for _ in range(3))
    good.share(1)
    spoiled.share(1)
    spoiled.flip_a_bit()
    assert target.load().origin == "peer" and target.holds(1)


def test_two_manifests_are_never_mixed(registry, spawn):
    """Two storage loads may differ, as in padding."""
    first, second, target = (spawn(Worker, transport="tcp") for _ in range(3))
    first.share(1)
    second.share(2)
    second.flip_a_bit("odd")
    report = target.load()
    assert target.holds(1) and len(report.bytes_by_source) == 1


@each_transport
@pytest.mark.parametrize("weights", [{}, {"w": torch.zeros(0, 4)}, nn.Identity()], ids=["none", "empty", "idle module"])
def test_a_rank_with_nothing_to_pull(registry, new_peer, transport, weights):
    new_peer(transport=transport).share(IDENTITY, rank=0, weights=weights)
    report = new_peer(transport=transport).load(IDENTITY, rank=0, weights=weights)
    assert (report.origin, sum(report.bytes_by_source.values())) == ("peer", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"revision": "3xKq"}, {"revision": "3XkQ"}),
        ({"extra_parameters": {"adapter": "3xKq"}}, {"extra_parameters": {"adapter": "3XkQ"}}),
        ({"extra_parameters": {"A": "1", "a": "2"}}, {"extra_parameters": {"A": "1", "a": "3"}}),
        ({"model_name": "org/Run"}, {"model_name": "org/run"}),
    ],
)
def test_identities_that_differ_only_in_what_the_hash_loses_do_not_match(registry, new_peer, theirs, ours):
    theirs, ours = dataclasses.replace(IDENTITY, **theirs), dataclasses.replace(IDENTITY, **ours)
    assert theirs.mx_source_id == ours.mx_source_id
    new_peer().share(theirs, rank=0, weights=random_weights(1))
    with pytest.raises(mx.LoadError, match="its id is ours, but it differs in"):
        new_peer().load(ours, rank=0, weights=(weights := random_weights(0)))
    assert same(weights, random_weights(0))
    new_peer().share(ours, rank=0, weights=random_weights(2))
    new_peer().load(ours, rank=0, weights=weights)
    assert same(weights, random_weights(2))


@pytest.mark.parametrize("revision", ["", " "])
@pytest.mark.parametrize("call", ["share", "load"])
def test_an_empty_revision_is_refused_with_the_remedy(registry, new_peer, call, revision):
    with pytest.raises(mx.ModelExpressError, match=r"has no revision.*Hub commit.*modelexpress seal"):
        getattr(new_peer(), call)(dataclasses.replace(IDENTITY, revision=revision), 0, random_weights(1))


@pytest.mark.parametrize(
    "view",
    [lambda t: t[:, :3], lambda t: t[::2].t(), lambda t: t[:, 1:2].expand(6, 4)],
    ids=["columns", "rows", "expanded"],
)
def test_what_lies_between_a_strided_views_elements_is_not_sent_or_overwritten(registry, new_peer, view):
    theirs, ours = torch.arange(1.0, 49).view(6, 8), torch.zeros(6, 8)
    new_peer().share(IDENTITY, rank=0, weights={"w": view(theirs)})
    report = new_peer().load(IDENTITY, rank=0, weights={"w": view(ours)})
    wanted = view(theirs).unique()
    assert torch.equal(view(ours), view(theirs)) and ours.count_nonzero() == len(wanted)
    assert sum(report.bytes_by_source.values()) == wanted.nbytes
