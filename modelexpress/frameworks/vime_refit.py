"""vime's weight updater, for its vLLM servers."""

from modelexpress.engines.vllm.refit.driver import update_vllm
from modelexpress.frameworks.updater import Updater


class WeightUpdater(Updater):
    package, update_servers = "vime", update_vllm


install = WeightUpdater.install
