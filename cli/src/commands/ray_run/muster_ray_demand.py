"""How many more nodes Ray's waiting work would use. It decides, and does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Ray's quantities are exact to 0.0001.
_ROUNDING = 1e-6
_IN = 1


@dataclass
class Room:
    """What is free on a node."""

    free: dict[str, float]
    labels: dict[str, str]

    def copy(self) -> Room:
        return Room(dict(self.free), self.labels)

    def take(self, asked: dict[str, float], selectors: Any, most: int) -> int:
        """Takes as many copies of a request as fit, and returns how many."""
        if selectors and not any(all(map(self._meets, it.label_constraints)) for it in selectors):
            return 0
        fitting = (int(self.free.get(name, 0) / amount + _ROUNDING) for name, amount in asked.items() if amount)
        count = max(0, min([most, *fitting]))
        for name, amount in asked.items():
            self.free[name] = self.free.get(name, 0) - count * amount
        return count

    def _meets(self, constraint: Any) -> bool:
        return bool((self.labels.get(constraint.label_key) in constraint.label_values) == (constraint.operator == _IN))


def for_waiting_work(state: Any, rooms: list[Room], new: Room, most: int) -> int:
    """`rooms` are those of the live nodes. Work that no `new` node would fit asks for none."""
    live = len(rooms)
    for group in state.pending_gang_resource_requests:
        # A group that is too large even for the most nodes gains nothing from some of them.
        trial = [room.copy() for room in rooms]
        if _place_group(group.requests, trial, new, live + most):
            rooms = trial
    _place_each(state.pending_resource_requests, rooms, new, live + most)
    return len(rooms) - live


def for_requested_resources(state: Any, new: Room, most: int) -> int:
    """The size of the whole cluster that `ray.autoscaler.sdk.request_resources` has asked for."""
    rooms: list[Room] = []
    _place_each((it for each in state.cluster_resource_constraints for it in each.resource_requests), rooms, new, most)
    return len(rooms)


def _place_each(counted: Iterable[Any], rooms: list[Room], new: Room, limit: int) -> None:
    for each in counted:
        asked, selectors, left = dict(each.request.resources_bundle), each.request.label_selectors, each.count
        for room in rooms:
            left -= room.take(asked, selectors, left)
        while left and len(rooms) < limit and (taken := (room := new.copy()).take(asked, selectors, left)):
            rooms.append(room)
            left -= taken


def _place_group(bundles: Any, rooms: list[Room], new: Room, limit: int) -> bool:
    constraints = [constraint for bundle in bundles for constraint in bundle.placement_constraints]
    wanted = [(dict(bundle.resources_bundle), bundle.label_selectors) for bundle in bundles]
    if any(constraint.HasField("affinity") for constraint in constraints):
        total: Counter[str] = Counter()
        for asked, _ in wanted:
            total.update(asked)
        wanted = [(dict(total), wanted[0][1])]
    is_spread = any(constraint.HasField("anti_affinity") for constraint in constraints)
    used: set[int] = set()
    for asked, selectors in wanted:
        allowed = (index for index in range(len(rooms)) if not (is_spread and index in used))
        if (index := next((it for it in allowed if rooms[it].take(asked, selectors, 1)), None)) is None:
            if len(rooms) >= limit or not (room := new.copy()).take(asked, selectors, 1):
                return False
            index = len(rooms)
            rooms.append(room)
        used.add(index)
    return True
