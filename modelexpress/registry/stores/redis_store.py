"""The store that several registries share. Every key starts with the format's version, `mx:1:`.

record:KEY     hash of `record`, `ref`, `beat` and `indexes`
index:NAME     record keys by heartbeat time
swarm:SWARM    hash of notes: `m/WORKER` is a member, or null if it has left, and `r/WORKER` the time of a report
changes:SWARM  those fields by the time of their last change, so that a registry reads only what is new to it
notes          every [swarm, field] by the time after which it may go
claim:NAME     a claim, which expires by itself
secret         from which the keys of workers with ServiceAccount tokens are derived
load:NAME      a load's status, which expires by itself
loads          those names by the time at which they expire
alive          missing if the data is new or lost, or no registry has reached it for a while
recovering     set for a few seconds by the registry that notices that
"""

import dataclasses
import json
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from modelexpress import limits, p2p_pb2
from modelexpress.errors import StoreError
from modelexpress.registry.stores.contract import Beat, Entry, Index
from modelexpress.registry.stores.redis_link import RedisLink
from modelexpress.swarm.claim import Claim
from modelexpress.swarm.members import SUSPECT_SECONDS, Member, SwarmMembers, drop_empty
from modelexpress.swarm.timing import heartbeat_delay

T = TypeVar("T")

_PREFIX = "mx:1:"
_BATCH = 500  # A script blocks the server, and its reply blocks this process.
_FAREWELL_SECONDS = 30
_CLAIM_TRIES = 50

_CHECK = """
if redis.call('EXISTS', P..'alive') == 0 then redis.call('SET', P..'recovering', 1, 'PX', ARGV[1]) end
redis.call('SET', P..'alive', 1, 'EX', 10)
return {redis.call('EXISTS', P..'recovering'), redis.call('TIME')}
"""
_SECRET = " redis.call('SET', P..'secret', ARGV[1], 'NX') return redis.call('GET', P..'secret')"
_BEAT = """
local indexes = redis.call('HGET', P..'record:'..ARGV[1], 'indexes')
if not indexes then return 0 end
redis.call('HSET', P..'record:'..ARGV[1], 'beat', ARGV[2])
for _, index in ipairs(cjson.decode(indexes)) do redis.call('ZADD', P..'index:'..index, ARGV[3], ARGV[1]) end
return 1
"""
_PUT = f"""
local all = P..'index:{Index.ALL}'
if not redis.call('ZSCORE', all, ARGV[1]) and redis.call('ZCARD', all) >= tonumber(ARGV[4]) then return 0 end
redis.call('HSET', P..'record:'..ARGV[1], 'record', ARGV[5], 'ref', ARGV[6], 'indexes', ARGV[7])
{_BEAT}"""
_READ = r"""
local found = {}
for at = 1, math.min(#keys, ARGV[1]) do
  local fields = redis.call('HMGET', P..'record:'..keys[at], 'ref', 'beat')
  if fields[1] then found[#found + 1] = fields[2]..'\n'..fields[1] end
end
return {found, cjson.encode(keys)}
"""
_NEWEST = f" local keys = redis.call('ZREVRANGE', P..'index:'..ARGV[2], 0, ARGV[3] - 1){_READ}"
_THESE = f" local keys = cjson.decode(ARGV[2]){_READ}"
_DELETE_OLDER = f"""
local all = P..'index:{Index.ALL}'
local keys = redis.call('ZRANGEBYSCORE', all, '-inf', '('..ARGV[1], 'LIMIT', 0, ARGV[2])
for _, key in ipairs(keys) do
  for _, index in ipairs(cjson.decode(redis.call('HGET', P..'record:'..key, 'indexes') or '[]')) do
    redis.call('ZREM', P..'index:'..index, key)
  end
  redis.call('ZREM', all, key)
  redis.call('DEL', P..'record:'..key)
end
return #keys
"""
_POST = """
local swarm, field, note = ARGV[1], ARGV[2], cjson.encode({ARGV[1], ARGV[2]})
if not redis.call('ZSCORE', P..'notes', note) and redis.call('ZCARD', P..'notes') >= tonumber(ARGV[5]) then return 0 end
local time, last = redis.call('TIME'), redis.call('ZREVRANGE', P..'changes:'..swarm, 0, 0, 'WITHSCORES')[2]
redis.call('HSET', P..'swarm:'..swarm, field, ARGV[3])
redis.call('ZADD', P..'changes:'..swarm, math.max(time[1] * 1e6 + time[2], (last or 0) + 1), field)
redis.call('ZADD', P..'notes', ARGV[4], note)
return 1
"""
_CHANGES = """
local found, changes = {}, redis.call('ZRANGEBYSCORE', P..'changes:'..ARGV[1], '('..ARGV[2], 'inf', 'WITHSCORES')
for at = 1, #changes, 2 do
  found[#found + 1] = {changes[at], redis.call('HGET', P..'swarm:'..ARGV[1], changes[at]) or 'null'}
end
return {changes[#changes] or ARGV[2], found}
"""
_FORGET_NOTES = """
local notes = redis.call('ZRANGEBYSCORE', P..'notes', '-inf', '('..ARGV[1], 'LIMIT', 0, ARGV[2])
for _, note in ipairs(notes) do
  local swarm, field = unpack(cjson.decode(note))
  redis.call('HDEL', P..'swarm:'..swarm, field)
  redis.call('ZREM', P..'changes:'..swarm, field)
  redis.call('ZREM', P..'notes', note)
end
return #notes
"""
_PUT_LOAD = """
redis.call('ZREM', P..'loads', ARGV[1])
if tonumber(ARGV[4]) <= 0 or redis.call('ZCARD', P..'loads') >= tonumber(ARGV[5]) then return end
redis.call('ZADD', P..'loads', ARGV[3], ARGV[1])
redis.call('SET', P..'load:'..ARGV[1], ARGV[2], 'PX', ARGV[4])
"""
_SWAP_CLAIM = """
if (redis.call('GET', P..'claim:'..ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('SET', P..'claim:'..ARGV[1], ARGV[3], 'PX', ARGV[4])
return 1
"""


class RedisStore:
    """Claims are atomic. Assignments take no lock, so two registries may both give out a source's last slot."""

    def __init__(self, url: str, recovery_seconds: float, most: int = limits.RECORDS) -> None:
        self._link = RedisLink(url)
        self._recovery_seconds, self._most = recovery_seconds, most
        self._last_count = self._failovers = 0
        self._clock_offset: float | None = None
        self._memberships: defaultdict[str, SwarmMembers] = defaultdict(SwarmMembers)
        self._read_up_to: dict[str, float] = {}

    def now(self) -> float:
        return time.time() if self._clock_offset is None else time.monotonic() + self._clock_offset

    async def _run(self, script: str, *arguments: str | bytes | float) -> Any:
        """Sent whole each time, since a server that restarts forgets its scripts."""
        return await self._link.call("EVAL", f"local P = '{_PREFIX}'{script}", 0, *arguments)

    async def check(self) -> None:
        # Redis 6 lets scripts write on a primary that has lost its replicas, and refuses only plain commands.
        await self._link.call("DEL", f"{_PREFIX}nothing")
        await self.is_recovering()

    async def is_recovering(self) -> bool:
        recovery_ms = int(1000 * max(self._recovery_seconds, 1.2 * heartbeat_delay(self._last_count)))
        recovering, (seconds, microseconds) = await self._run(_CHECK, recovery_ms)
        if self._failovers != self._link.failovers:  # The last writes before it may be lost, a claim among them.
            await self._link.call("SET", f"{_PREFIX}recovering", 1, "PX", recovery_ms)
            self._memberships.clear()
            self._failovers, self._read_up_to = self._link.failovers, {}
            return await self.is_recovering()
        offset = int(seconds) + int(microseconds) / 1e6 - time.monotonic()
        # A reply's own delay must not make the clock jump back and forth.
        if self._clock_offset is None or not -0.5 < offset - self._clock_offset < 0:
            self._clock_offset = offset
        return bool(recovering)

    async def secret(self, proposal: bytes) -> bytes:
        return bytes(await self._run(_SECRET, proposal))

    async def close(self) -> None:
        await self._link.close()

    async def put(self, entry: Entry, record: bytes) -> bool:
        beat, ref, indexes = entry.beat, entry.ref.SerializeToString(), json.dumps(entry.indexes)
        return bool(await self._run(_PUT, entry.key, json.dumps(beat), beat.at_ms, self._most, record, ref, indexes))

    async def beat(self, key: str, beat: Beat) -> bool:
        return bool(await self._run(_BEAT, key, json.dumps(beat), beat.at_ms))

    async def newest(self, index: str, count: int) -> list[Entry]:
        found, listed = await self._run(_NEWEST, _BATCH, index, count)
        entries, keys = _entries(found), json.loads(listed)
        for at in range(_BATCH, len(keys), _BATCH):
            found, _ = await self._run(_THESE, _BATCH, json.dumps(keys[at : at + _BATCH]))
            entries += _entries(found)
        return entries

    async def record(self, key: str) -> bytes | None:
        record: bytes | None = await self._link.call("HGET", f"{_PREFIX}record:{key}", "record")
        return record

    async def count(self) -> int:
        self._last_count = int(await self._link.call("ZCARD", f"{_PREFIX}index:{Index.ALL}"))
        return self._last_count

    async def delete_older(self, at_ms: int) -> None:
        while await self._run(_DELETE_OLDER, at_ms, _BATCH) == _BATCH:
            pass

    async def membership(self, swarm: str) -> SwarmMembers:
        newest, changes = await self._run(_CHANGES, swarm, since := self._read_up_to.get(swarm, 0))
        if since > self._read_up_to.get(swarm, 0):  # The copy was dropped meanwhile.
            return await self.membership(swarm)
        membership, self._read_up_to[swarm] = self._memberships[swarm], float(newest)
        for field, text in sorted(changes):  # Members before the reports on them.
            kind, worker_id, note = field[:1], field[2:].decode(), json.loads(text)
            if kind == b"r":
                membership.report(worker_id, note or 0)
            elif note is None:
                membership.remove(worker_id)
            else:
                fields = {field.name: note[field.name] for field in dataclasses.fields(Member)}
                membership.update(Member(**{**fields, "upstreams": frozenset(note["upstreams"])}))
        return membership

    async def _post(self, swarm: str, field: str, note: object, until: float) -> bool:
        return bool(await self._run(_POST, swarm, field, json.dumps(note, default=list), until, self._most))

    async def join(self, swarm: str, member: Member) -> bool:
        return await self._post(swarm, f"m/{member.worker_id}", vars(member), member.expires)

    async def leave(self, swarm: str, worker_id: str) -> None:
        await self._post(swarm, f"m/{worker_id}", None, self.now() + _FAREWELL_SECONDS)

    async def report(self, swarm: str, worker_id: str) -> None:
        await self._post(swarm, f"r/{worker_id}", self.now(), self.now() + SUSPECT_SECONDS)

    async def change_claim(self, name: str, change: Callable[[Claim], T]) -> T:
        for _ in range(_CLAIM_TRIES):
            stored = await self._link.call("GET", f"{_PREFIX}claim:{name}") or b""
            before = Claim(**json.loads(stored or b"{}"))
            result = change(claim := dataclasses.replace(before))
            keep_ms = max(int((claim.kept_until - self.now()) * 1000), 1)
            if claim == before or await self._run(_SWAP_CLAIM, name, stored, json.dumps(vars(claim)), keep_ms):
                return result
        raise StoreError("a claim keeps changing under this call")

    async def put_load(self, name: str, status: bytes, until: float) -> None:
        await self._run(_PUT_LOAD, name, status, until, int((until - self.now()) * 1000), self._most)

    async def loads(self) -> list[bytes]:
        names = await self._link.call("ZRANGEBYSCORE", f"{_PREFIX}loads", self.now(), "inf")
        keys = [f"{_PREFIX}load:".encode() + name for name in names]
        batches = [await self._link.call("MGET", *keys[at : at + _BATCH]) for at in range(0, len(keys), _BATCH)]
        return [status for batch in batches for status in batch if status]

    async def count_loads(self) -> int:
        return int(await self._link.call("ZCARD", f"{_PREFIX}loads"))

    async def forget_swarms(self) -> None:
        await self._link.call("ZREMRANGEBYSCORE", f"{_PREFIX}loads", "-inf", self.now())
        drop_empty(self._memberships, self.now())
        self._read_up_to = {swarm: at for swarm, at in self._read_up_to.items() if swarm in self._memberships}
        while await self._run(_FORGET_NOTES, self.now(), _BATCH) == _BATCH:
            pass


def _entries(found: list[bytes]) -> list[Entry]:
    parts = (item.split(b"\n", 1) for item in found)
    return [Entry(p2p_pb2.SourceInstanceRef.FromString(ref), Beat(*json.loads(beat))) for beat, ref in parts]
