"""What a holder wants, and whom the registry assigns where there are holders."""

from modelexpress.hold.copy import Key
from modelexpress.hold.wants import fullest, wants
from modelexpress.p2p_pb2 import SourceInstanceRef
from modelexpress.registry import labels
from modelexpress.swarm.members import HOLDER, Member, SwarmMembers


def ref(manifest, layout="L", holder=False, slots=""):
    notes = {labels.MANIFEST: manifest, labels.LAYOUT: layout, labels.SLOTS: slots, HOLDER: "yes" * holder}
    return SourceInstanceRef(mx_source_id="id", topology={name: note for name, note in notes.items() if note})


def wanted(listed, *held):
    held = [(Key("id", 0, variant), manifest) for variant, manifest in held]
    return [(want.key.variant, want.manifest_id) for want in wants(listed, held)]


def test_one_copy_is_wanted_of_each_layout_from_its_commonest_manifest():
    listed = [ref("a"), ref("b"), ref("b"), *[ref("c", holder=True)] * 5, ref("d", "M"), ref("old", layout="")]
    assert wanted(listed) == [("L", "b"), ("M", "d")]
    assert wanted(listed, ("L", "a"), ("M", "d")) == []


def test_only_replicas_make_a_holder_replace_its_copy():
    assert wanted([ref("b", holder=True)], ("L", "a")) == []
    assert wanted([ref("b"), ref("a", holder=True)], ("L", "a")) == [("L", "b")]


def test_an_archive_is_wanted_for_each_set_of_slots_that_no_other_covers():
    listed = [ref("a", slots="0_0"), ref("b", slots="2_0 3_0")]
    assert wanted(listed, ("0_0 1_0", "c")) == [("2_0 3_0", "b")]


def test_small_files_are_never_replaced_by_fewer():
    few, many = ref("few"), ref("many")
    few.topology[labels.FILES], many.topology[labels.FILES] = "3", "4"
    assert fullest([few, few, many, weights := ref("w", "M")], {}) == [many, weights]
    assert fullest([few], {Key("id", 0, "L"): 4}) == []


def swarm(**hosts):
    members = SwarmMembers(seed=0)
    for name, host in hosts.items():
        place = {"host": host} | ({HOLDER: "yes"} if name.startswith("holder") else {})
        members.update(Member(name, "endpoint", complete=not name.endswith("new"), place=place))
    return members


def names(members):
    return [member.worker_id for member in members]


def test_a_holder_beside_the_reader_serves_alone_until_it_is_slow_or_fails():
    members = swarm(**{f"replica{n}": "here" for n in range(200)}, holder="here", holder2="there", new="here")
    assert names(members.assign("new", (), 0)) == ["holder"]
    members.update(Member("new", "endpoint", place={"host": "here"}, upstreams=frozenset(["holder"])))
    assert members.assign("new", (), 0) == []
    assert len(members.assign("new", (), 0, is_slow=True)) == 5
    assert len(members.assign("new", ["holder"], 0)) == 5


def test_a_holder_elsewhere_comes_before_the_replicas_and_with_them():
    members = swarm(**{f"replica{n}": f"host{n}" for n in range(200)}, holder="there", new="here")
    assigned = names(members.assign("new", (), 0))
    assert (assigned[0], len(assigned)) == ("holder", 6)


def test_holders_leave_most_of_a_replicas_slots_to_targets():
    members = swarm(replica="a", **{f"holder{n}new": f"host{n}" for n in range(20)}, new="b")
    assert sum("replica" in names(members.assign(f"holder{n}new", (), 0)) for n in range(20)) == 2
    assert "replica" in names(members.assign("new", (), 0))
