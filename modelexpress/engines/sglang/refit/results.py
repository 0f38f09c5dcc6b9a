"""Drops what a scheduler has computed with the old weights and kept for later requests."""

from typing import Any

from sglang.srt.managers import mm_schedule
from sglang.srt.runtime_context import get_memory

from modelexpress.engines.sglang import private
from modelexpress.errors import RefitError

# These settings name stores outside the server, whose keys say nothing of the weights.
_STORES = ("hicache_storage_backend", "enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker")


def refuse_lasting_stores() -> None:
    for name in _STORES:
        if getattr(get_memory(), name):
            raise RefitError(
                f"with --{name.replace('_', '-')}, requests would go on using KV entries of the old weights. "
                "Start SGLang without it."
            )


def drop_results(updater: Any) -> bool:
    """Returns False if the scheduler is still busy. Every rank must call it at the same step."""
    scheduler = updater.scheduler
    # A paused scheduler leaves out these two parts of its step, and would stay busy for ever.
    private.FINISH_HOST_WRITES.of(scheduler)()
    if scheduler.grammar_manager.has_waiting_grammars():
        for request in scheduler.grammar_manager.get_ready_grammar_requests():
            private.ENQUEUE.of(scheduler)(request)
    if not updater.flush_cache(empty_cache=False):
        return False
    if mm_schedule.embedding_cache is not None:  # Before 1.0, the flush leaves the embeddings of images.
        mm_schedule.embedding_cache.clear()
    return True
