"""slime's weight updater, for its SGLang servers."""

from modelexpress.engines.sglang.refit.driver import update_sglang
from modelexpress.frameworks.updater import Updater


class WeightUpdater(Updater):
    package, update_servers = "slime", update_sglang


install = WeightUpdater.install
