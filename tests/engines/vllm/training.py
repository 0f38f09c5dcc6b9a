"""Drives real vLLM ranks through an update, as its routes would."""

from safetensors.torch import load_file

from tests.refit.parties import rows_of

REFIT = {"weight_transfer_config": {"backend": "modelexpress"}}


def publish(trainers, version, folder, leave_out=(), **options):
    weights = {name: t for name, t in load_file(folder / "model.safetensors").items() if name not in leave_out}
    for trainer in trainers:
        trainer.publish(version, rows_of(weights, trainer.rank, trainer.world_size), **options)


def prefetch(rank, version, **info):
    rank.worker.init_weight_transfer_engine({"run": "run", "version_id": version, **info})


def update(rank, version):
    rank.worker.start_weight_update()
    rank.worker.update_weights({"version_id": version})
    rank.worker.finish_weight_update()


def failure_of_prefetch(rank, version):
    return failure_of_update(rank, version, prefetch)


def failure_of_update(rank, version, step=update):
    try:
        step(rank, version)
    except Exception as error:  # noqa: BLE001
        return str(error)


def refit(replica, version):
    replica.run(prefetch, version)
    replica.run(update, version)


class Sabotage:
    """A worker extension."""

    def fail_the_next_install_on_rank_0(self):
        if self.rank == 0:
            _fail_once_midway(self)


def sabotage(rank):
    _fail_once_midway(rank.worker)


def _fail_once_midway(worker):
    method = worker.get_model().model.layers[1].mlp.experts.routed_experts.quant_method

    def fail(layer):
        del method.process_weights_after_loading
        raise MemoryError("out of memory")

    method.process_weights_after_loading = fail
