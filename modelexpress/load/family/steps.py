"""Pulls one rank's shard from replicas of other layouts. The ranks of a replica vote after each step.

The rank first builds its model from placeholders, to learn what each of its parts is made from. If sources hold all of
them, it pulls them. If not, it builds again with real values for the parts that nobody holds, and pulls the rest.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from modelexpress import limits
from modelexpress.errors import LoadError, NoSourceError, OutageError
from modelexpress.identity.source import SourceIdentity
from modelexpress.load.family.files import Files
from modelexpress.load.family.members import Members
from modelexpress.load.family.offer import list_parts
from modelexpress.load.family.reshard import Plan, Values, Window
from modelexpress.load.family.supply import Sources, Supply
from modelexpress.load.outcomes import Pulled, Wanted
from modelexpress.load.status import Status
from modelexpress.load.target import Agreement, FamilyTarget, Target
from modelexpress.model.build.outline import Outline
from modelexpress.model.weights import Weights
from modelexpress.parts.cover import Supplier, cover
from modelexpress.parts.description import Described, Description
from modelexpress.parts.feed import Feed
from modelexpress.pieces.manifest import Manifest, scalars_from_wire
from modelexpress.pull.progress import Receipts, bytes_received
from modelexpress.registry import labels
from modelexpress.serve.share import Share
from modelexpress.text import size_text
from modelexpress.wire import peer_pb2


class FromFamily:
    def __init__(
        self, target: Target, builder: FamilyTarget, wanted: Wanted, family: SourceIdentity, status: Status
    ) -> None:
        self._target, self._builder, self._wanted, self._status = target, builder, wanted, status
        self._agree, self._members = Agreement(target), Members(wanted.worker, family)
        self._supply = Supply(self._members, wanted, status)
        self._weights: Weights | None = None
        self._description: Description | None = None  # It outlives the model, so that another search builds nothing.
        self._lacking: list[int] = []  # The parts that nobody held at the last search.
        self._relay: Share | None = None
        self._resharded: Counter[tuple[str, str]] = Counter()

    def is_listed(self) -> bool:
        """Whether any worker of the family may hold what the workers of our own layout and rank do not."""
        ours, failed = self._wanted.identity.mx_source_id, self._members.failures
        with contextlib.suppress(OutageError):
            for ref in () if self._wanted.worker.registry.is_down else self._members.listed():
                if (ref.mx_source_id != ours or labels.MOVES in ref.topology) and ref.worker_id not in failed:
                    return True
        return False

    def pull(self, *, may_reshard: bool) -> Pulled:
        """Raises on every rank if it fails on any, and has then freed what it built."""
        agree = self._agree
        try:
            if not self._description:
                outline = agree.on(self._fetch_outline)
                agree.on(functools.partial(self._build, Feed(outline)))
            agree.on(self._find_suppliers)
            if not agree.any_rank(bool(self._lacking)):
                if not self._weights:
                    agree.on(functools.partial(self._build, Feed(self._described.outline)))
                pulled = agree.on(functools.partial(self._pull_parts, frozenset()))
            elif may_reshard:
                pulled = self._reshard()
            else:
                raise self._nobody_holds()
            agree.on(functools.partial(pulled.adopt, self._target))
        except BaseException:
            self._free_the_model()
            raise
        return pulled

    def needs_no_storage(self) -> bool:
        """After a pull that found parts lacking: whether peers have slices for all of those, on every rank."""
        plan = self._agree.on(lambda: self._plan() if self._description else None)
        return not self._agree.any_rank(plan is None or plan.storage_bytes > 0)

    @property
    def _described(self) -> Description:
        if not self._description:
            raise LoadError("the model has not been built")
        return self._description

    def _fetch_outline(self) -> Outline:
        if outline := self._members.outline(self._supply.ask(_have_every_expert)):
            return outline
        raise self._nobody_holds()

    def _build(self, feed: Feed) -> None:
        self._weights, self._description = self._builder.prepare_parts(feed)
        if obstacle := next((part.obstacle for part in self._description.parts if part.obstacle), ""):
            raise LoadError(f"other layouts cannot supply this model, since {obstacle}", kind="layout")

    def _find_suppliers(self) -> None:
        self._lacking = self._supply.lacking(self._to_pull(frozenset()))
        if not (suppliers := self._supply.suppliers):
            raise self._nobody_holds()
        if not any(supplier.listed.other_scalars == self._described.other_scalars for supplier in suppliers):
            raise LoadError("loading leaves other values outside the layers here than in other layouts", kind="layout")

    def _to_pull(self, real: frozenset[str]) -> dict[int, Described]:
        """The parts that hold placeholders, if only these tensors of the checkpoint had their real values."""
        parts = enumerate(self._described.parts)
        return {index: part for index, part in parts if not (part.is_own or (part.needs and part.needs <= real))}

    def _nobody_holds(self, more: str = "") -> NoSourceError:
        if not self._lacking or not self._supply.suppliers:
            return self._supply.failure("no other layout could supply this replica")
        first = self._described.parts[self._lacking[0]]
        others = f" and {len(self._lacking) - 1} more part(s)" if self._lacking[1:] else ""
        return self._supply.failure(f"no other layout holds {first}{others} as this rank needs it{more}", kind="layout")

    def _plan(self) -> Plan:
        needs = [self._described.parts[index].needs for index in self._lacking]
        # Even a rank that lacks nothing must not give placeholders to a collective whose result another rank keeps.
        names = self._described.exchanged.union(*needs, self._described.unplaced if needs else ())
        return Plan(self._described, names, self._supply.suppliers)

    def _reshard(self) -> Pulled:
        agree = self._agree
        plan, files = agree.on(self._plan_and_open_files)
        if not agree.any_rank(bool(plan.from_peers or self._to_pull(frozenset(plan.forms)))):
            raise self._nobody_holds()
        self._free_the_model()
        agree.on(functools.partial(self._build_with_values, plan, files))
        pulled = agree.on(functools.partial(self._pull_parts, frozenset(plan.forms)))
        pulled.storage_bytes, pulled.reason = plan.storage_bytes, _remainder(plan)
        return pulled

    def _plan_and_open_files(self) -> tuple[Plan, Files | None]:
        if not all(self._described.parts[index].needs for index in self._lacking):
            raise self._nobody_holds(", and we did not see what each is made from")
        if not (plan := self._plan()).from_storage:
            return plan, None
        if self._wanted.worker.settings.require_peers or not self._target.can_read_storage:
            raise self._nobody_holds(f", and {_remainder(plan)}")
        return plan, self._builder.open_files({name: plan.forms[name] for name in plan.from_storage})

    def _build_with_values(self, plan: Plan, files: Files | None) -> None:
        planned, device = self._described, self._wanted.worker.device
        on = torch.device("cpu") if device.is_host else torch.device(device.kind, device.index)
        try:
            with contextlib.closing(Values(plan, files, on, self._fill_window)) as values:
                self._build(Feed(planned.outline, values))
                values.require_all_given(self._described.reads, planned.reads)
        except BaseException:
            self._description = planned
            raise
        if files:
            self._builder.require_same_checkpoint()

    def _fill_window(self, window: Window) -> None:
        receipts: Receipts = {}
        self._supply.fill(window.store, window.sources, receipts, hints=None)
        self._resharded += bytes_received(window.store, receipts)

    def _pull_parts(self, real: frozenset[str]) -> Pulled:
        if not (weights := self._weights):
            raise LoadError("the model has not been built")
        description, pieces = self._described, weights.pieces.parts
        wanted = {index: part.signature for index, part in self._to_pull(real).items()}
        in_place = [piece for index, run in enumerate(pieces) if index not in wanted for piece in run]
        own = dict(zip(in_place, weights.digest_runs(list(map(weights.pieces.fragments, in_place))), strict=True))
        constants = np.flatnonzero(np.isin(weights.pieces.span, description.constants)).tolist()
        as_built = weights.digest_fragments(constants)
        chosen: dict[int, peer_pb2.Part] = {}

        def sources(suppliers: Sequence[Supplier]) -> Sources:
            found = cover(wanted, pieces, suppliers)
            chosen.update(found.chosen)
            return (
                (_manifest(weights, description, chosen, own), found.overlaps) if len(chosen) == len(wanted) else None
            )

        receipts: Receipts = {piece: (digest, "", "") for piece, digest in own.items()}
        manifest, self._relay = self._supply.fill(weights, sources, receipts, self._target.hints())
        if changed := [n for n, digest in weights.digest_fragments(constants).items() if digest != as_built[n]]:
            name = weights.names_of(weights.pieces.span[changed[:1]])
            raise LoadError(f"{name} differs between layouts, and we did not see what it is made from", kind="layout")
        listed = list_parts(self._wanted.identity, description, pieces, manifest, chosen)
        seconds = self._supply.seconds
        return Pulled(self._wanted, weights, manifest, self._relay, receipts, seconds, listed, self._resharded)

    def _free_the_model(self) -> None:
        self._status.waiting("")  # So that it lets go of the last pull.
        if self._relay:
            self._relay.withdraw()
        if self._weights:
            self._weights.release()
        self._relay = self._weights = None
        self._resharded = Counter()
        self._target.discard()


def _have_every_expert(suppliers: Sequence[Supplier]) -> bool:
    """A rank that was given only its own experts has no others in its outline."""
    held = {part.expert for supplier in suppliers for part in supplier.parts if part.HasField("expert")}
    return not held or held >= set(range(min(suppliers[0].listed.expert_count, limits.EXPERTS)))


def _manifest(
    weights: Weights, description: Description, chosen: Mapping[int, peer_pb2.Part], own: Mapping[int, bytes]
) -> Manifest:
    """`chosen` are the sources' parts, and `own` has the digests of the pieces of all other parts."""
    theirs = scalars_from_wire(scalar for part in chosen.values() for scalar in part.scalars)
    if description.has_numbers_of_experts and (theirs or description.scalars):
        raise LoadError("a float of this model may depend on which experts a rank holds", kind="layout")
    replaced = {place for index in chosen for place in description.scalars.get(description.parts[index].layer, ())}
    scalars = {place: value for place, value in weights.scalars.items() if place not in replaced} | theirs
    digests = (
        chosen[index].piece_digests if index in chosen else b"".join(own[piece] for piece in run)
        for index, run in enumerate(weights.pieces.parts)
    )
    return Manifest(weights.layout.digest, b"".join(digests), scalars)


def _remainder(plan: Plan) -> str:
    if not plan.from_storage:
        return ""
    more = f" and {len(plan.from_storage) - 1} more tensor(s)" if len(plan.from_storage) > 1 else ""
    size = size_text(plan.storage_bytes)
    return f"no source has {next(iter(plan.from_storage))}{more} as the checkpoint has it ({size})"
