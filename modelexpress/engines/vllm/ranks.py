"""The ranks of one replica, which take each step of a load or an update together."""

from typing import Any

from vllm import distributed, envs

from modelexpress.engines.vllm.identity.derive import is_draft, topology_of
from modelexpress.engines.voters import Voters
from modelexpress.errors import IdentityError
from modelexpress.identity.topology import Position


class Ranks(Voters):
    def __init__(self, config: Any, model_config: Any, timeout: float | None = None, *, across_dp: bool = True) -> None:
        """While they serve, DP ranks get a call at different steps, and so cannot vote on it."""
        self._config, self._model_config = config, model_config
        groups = _coordinators()
        if is_draft(config, model_config):
            del groups["pp"]  # Only the last stage loads a draft.
        if not across_dp:
            del groups["dp"]
        if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH:
            groups = {}  # This rank joins a running replica, whose other ranks loaded long ago.
        super().__init__(groups.values(), timeout)

    def position(self) -> Position:
        topology, groups = topology_of(self._config, self._model_config), _coordinators()
        for axis, group in groups.items():
            if group.world_size != getattr(topology, axis):
                raise IdentityError(
                    f"vLLM's {axis} group has {group.world_size} ranks, but its config says {getattr(topology, axis)}"
                )
        return Position(**{axis: group.rank_in_group for axis, group in groups.items()})

    def worker_rank(self) -> int:
        return topology_of(self._config, self._model_config).worker_rank(self.position())


def _coordinators() -> dict[str, Any]:
    return {
        "tp": distributed.get_tp_group(),
        "pcp": distributed.get_pcp_group(),
        "pp": distributed.get_pp_group(),
        "dp": distributed.get_dp_group(),
    }
