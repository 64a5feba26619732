"""The one door to the ledger. Any thread may call any method; no I/O happens under the ledger's lock."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import msgspec

from device_plugin.config.schema import Config
from device_plugin.host import kubelet
from device_plugin.model.errors import Refusal
from device_plugin.model.grant import Grant
from device_plugin.model.holds import Claim, CpuRequest, Pin, Pod
from device_plugin.model.inventory import Inventory
from device_plugin.model.paths import Paths
from device_plugin.node import admission, claims
from device_plugin.node.follower import Follower
from device_plugin.node.ledger import Ledger, LockedLedger
from device_plugin.node.snapshot import NodeObject, Snapshot
from device_plugin.node.state import State, StateFile

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        paths: Paths,
        config: Config,
        file: StateFile,
        saved: State,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.paths = paths
        self._file = file
        self._clock = clock
        self._ledger = Ledger(config, saved)
        self._locked = LockedLedger(self._ledger)
        self._follower = Follower(paths, self._locked, clock)
        self._boot_state = saved
        self._saved: State | None = None
        self._saving = threading.RLock()  # One change to claims or pins at a time, from check to disk.

    def snapshot(self) -> Snapshot:
        """The same object comes back until something changes."""
        return self._locked.snapshot()

    def subscribe(self, wake: threading.Event, *, to_grants: bool = False) -> None:
        """Set `wake` after each change. An Allocate counts only on request: a woken thread slows it."""
        self._locked.subscribe(wake, to_grants=to_grants)

    def unsubscribe(self, wake: threading.Event) -> None:
        self._locked.unsubscribe(wake)

    # What the scanner and the faces learn.

    def set_host(self, config: Config, inventory: Inventory, faults: dict[str, str]) -> None:
        ledger = self._ledger
        if (config, inventory, faults) != (ledger.config, ledger.catalogue.inventory, ledger.faults):
            with self._locked.changing():
                ledger.config, ledger.faults = config, faults
                if inventory != ledger.catalogue.inventory:
                    ledger.set_inventory(inventory)

    def set_kubelet(self, settings: kubelet.Settings, static_cpu_manager: bool) -> None:
        self._assign(kubelet_settings=settings, static_cpu_manager=static_cpu_manager)

    def set_standby(self, rivals: Mapping[str, str]) -> None:
        self._assign(standby=dict(rivals))

    def set_nri_connected(self, connected: bool) -> None:
        self._assign(nri_connected=connected)

    def set_node_object(self, node_object: NodeObject) -> None:
        self._assign(node_object=node_object)

    def expect_pods(self, expected: bool = True) -> None:
        """Say whether there is an API server, though it may not have answered yet."""
        self._assign(watches_pods=expected)

    def set_pods(self, pods: Iterable[Pod]) -> None:
        self._assign(pods={pod.uid: pod for pod in pods}, watches_pods=True)
        self._follower.find_ended()

    def set_expected_claims(self, expected: Iterable[Claim]) -> None:
        """Claims that are allocated to this node's pods count from now on, before their prepare."""
        self._assign(expected_claims={claim.uid: claim for claim in expected})

    def set_notice(self, topic: str, text: str | None) -> None:
        """Tell the operator of a lasting condition, or with None that it is over. It is logged once."""
        if self._ledger.notices.get(topic) != text:
            with self._locked.changing() as ledger:
                ledger.notices.pop(topic, None)
                if text:
                    ledger.notices[topic] = text

    def refresh(self) -> None:
        """Catch up with the kubelet's checkpoint and pod folders."""
        self._follower.read_checkpoint()
        self._follower.find_ended()

    def save(self, boot_state: State) -> None:
        """Save what no reply waits for, with the scanner's facts about this boot."""
        self._boot_state = boot_state
        with contextlib.suppress(Refusal):  # The notice tells of it, and the next round tries again.
            self._save()

    # The device-plugin API.

    def prefer(
        self, resource: str, available: Sequence[str], must_include: Sequence[str], size: int
    ) -> list[str]:
        self._follower.read_checkpoint()
        # The offer shows which of this resource are free, but not which of their partners.
        self._follower.find_ended_if_folders_changed()
        with self._locked.lock:
            ids = admission.prefer(self._ledger, resource, available, must_include, size, self._clock())
            held = admission.doubly_given(self._ledger, resource, available) if self._ledger.pods else []
        if avoided := [hold.id for hold in held if hold.id not in ids]:
            log.info("Passed over %s %s, which a running pod holds.", resource, avoided[0])
        return ids

    def allocate(self, resource: str, requests: Sequence[Sequence[str]]) -> list[Grant]:
        """Book the devices in memory, until the kubelet's checkpoint takes over. May be repeated."""
        self._follower.read_checkpoint()
        if self._ledger.pods:
            self._follower.refuse_double_grant(resource, [id for ids in requests for id in ids])
        try:
            with self._locked.lock:
                grants = admission.allocate(self._ledger, resource, requests, self._clock())
                self._locked.forget_snapshot()
        except Refusal:
            # The ID may be Healthy only for a pod that has ended, which the next checkpoint will show.
            with self._locked.changing() as ledger:
                ledger.resends[resource] += 1
            raise
        self._locked.wake_grant_listeners()
        return grants

    def check_start(self, resource: str, ids: Collection[str]) -> None:
        self.refresh()
        with self._locked.lock:
            admission.check_start(self._ledger, resource, ids)
            wanted = admission.devices_of(self._ledger, resource, ids)
        self._follower.wait_for_leavers(wanted)

    # Claims and CPUs. Each change is on disk before its call returns, or it did not happen.

    def prepare(self, claim: Claim, cpu_requests: Sequence[CpuRequest] = ()) -> Claim:
        """Return the claim with its CPUs, or raise Refusal. May be repeated."""
        self.refresh()
        self._follower.wait_for_leavers(
            [(each.key, each.replica) for each in claim.devices if not each.admin]
        )
        with self._saved_change() as ledger:
            ledger.claims[claim.uid] = booked = claims.admit(ledger, claim, cpu_requests)
        return booked

    def unprepare(self, uid: str) -> None:
        """An unknown claim is no error."""
        with self._saved_change() as ledger:
            ledger.claims.pop(uid, None)
            ledger.expected_claims.pop(uid, None)

    def pin(self, pod_uid: str, container: str, count: int, running_on: frozenset[int] = frozenset()) -> Pin:
        """Return a container's exclusive CPUs, the same at each of its restarts, or raise Refusal."""
        self._follower.read_checkpoint()
        with self._saved_change() as ledger:
            pin = ledger.pins.pop((pod_uid, container), None)
            if pin is None or len(pin.cpus) != count or not pin.cpus <= ledger.cpus.online:
                ledger.forget_derived()
                pin = claims.choose_pin(ledger, pod_uid, container, count, running_on)
            ledger.pins[pod_uid, container] = pin
        return pin

    def unpin(self, is_over: Callable[[Pin], bool]) -> None:
        if any(map(is_over, self.snapshot().pins)):
            with self._saved_change() as ledger:
                ledger.pins = {name: pin for name, pin in ledger.pins.items() if not is_over(pin)}

    @contextlib.contextmanager
    def _saved_change(self) -> Iterator[Ledger]:
        """A refusal wakes nobody, or a listener that retries would spin while the disk is full."""
        with self._saving:
            before = dict(self._ledger.claims), dict(self._ledger.pins)
            try:
                with self._locked.changing_quietly() as ledger:
                    yield ledger
                if before != (ledger.claims, ledger.pins):
                    self._save()
            except Refusal:
                with self._locked.changing_quietly() as ledger:
                    ledger.claims, ledger.pins = before
                raise
        self._locked.wake_listeners()

    def _assign(self, **values: object) -> None:
        if any(getattr(self._ledger, name) != value for name, value in values.items()):
            with self._locked.changing() as ledger:
                for name, value in values.items():
                    setattr(ledger, name, value)

    def _save(self) -> None:
        with self._saving:
            with self._locked.lock:
                state = msgspec.structs.replace(
                    self._boot_state,
                    claims=tuple(self._ledger.claims.values()),
                    pins=tuple(self._ledger.pins.values()),
                    records=tuple(self._ledger.kubelet.records),
                    kubelet_start=self._ledger.kubelet.kubelet_start,
                    leavers=self._ledger.leavers.records,
                    resources=frozenset(self._ledger.offered_ids),
                    node_addresses=self._ledger.node_object.addresses,
                )
            if state == self._saved:
                return
            try:
                self._file.save(state)
            except OSError as error:
                self._saved = None
                problem = f"cannot write {self._file.path}: {error.strerror}. Free or repair that disk"
                self.set_notice("state", f"Claims and exclusive CPUs are refused: {problem}.")
                raise Refusal(problem) from error
            self._saved = state
            self.set_notice("state", None)
