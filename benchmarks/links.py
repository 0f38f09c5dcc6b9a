"""Fan-out, fan-in and failover between hosts whose links are the limit."""

import signal
import time

from benchmarks.contenders import Fleet, gloo, ours, plain_sockets, upstream
from benchmarks.rows import at_least, at_most
from tests.support.network import Network

NBYTES = 256 << 20
MEGABITS = 500


def with_a_fault(network, hosts, fate=None, after=0):
    """Two sources, either of which could fill the target's link. One meets its fate near the end, where no
    other work is left to hide the wait."""
    with Fleet(NBYTES, network=network, transport="tcp") as fleet:
        sources, (target,) = fleet.sources(hosts[:2]), fleet.workers(hosts[2:3])
        target.begin("load")
        time.sleep(after)
        if fate:
            sources[0].signal(fate)
        return target.finish()


def run():
    with Network() as network:
        hosts = [network.host(MEGABITS) for _ in range(9)]
        source, options = hosts[0], {"network": network, "transport": "tcp"}

        one, eight = (ours(NBYTES, [source], hosts[1 : 1 + n], **options) for n in (1, 8))
        (their_one,), (their_eight,) = (upstream(NBYTES, source, hosts[1 : 1 + n], tcp=True)[0] for n in (1, 8))
        gloo_ratio = gloo(NBYTES, hosts) / gloo(NBYTES, hosts[:2])
        beside = f"ours {eight:.2f} s and {one:.2f} s; upstream {their_eight / their_one:.1f}, gloo {gloo_ratio:.1f}"
        yield at_most("8 receivers against one, time", eight / one, 1.25, beside)

        link = plain_sockets(NBYTES, hosts[:2])
        slow = [network.host(MEGABITS // 4) for _ in range(4)]
        theirs = link / upstream(NBYTES, slow[0], [source], tcp=True)[0][0]
        share = link / ours(NBYTES, slow, [source], **options)
        yield at_least(
            "4 sources at a quarter of the link each, % of a socket on it",
            100 * share,
            80,
            f"upstream {100 * theirs:.0f}",
        )

        calm = with_a_fault(network, hosts)
        for name, fate in [("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)]:
            yield at_most(
                f"Seconds lost to a {name} source", max(with_a_fault(network, hosts, fate, calm - 0.3) - calm, 0), 1
            )
