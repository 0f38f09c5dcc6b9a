"""Imported by the fork server, so that each rank starts with SGLang already loaded."""
# ruff: noqa: F401

import gc

import sglang.srt.entrypoints.http_server
import sglang.srt.managers.scheduler
import sglang.srt.models.registry

import modelexpress.engines.sglang.adapter

gc.freeze()
