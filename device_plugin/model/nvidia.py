"""What NVIDIA's driver stack on the host adds to sysfs and procfs.

Times are the monotonic clock's, which all processes share until a reboot.
"""

import msgspec

# The node labels that name an NVLink domain, in the order of `Card.clique`.
DOMAIN_LABELS = ("nvidia.com/gpu.clusteruuid", "nvidia.com/gpu.cliqueid")


class MigSlice(msgspec.Struct, frozen=True, kw_only=True):
    uuid: str
    gi: int  # Its GPU instance.
    ci: int  # Its compute instance.
    profile: str  # 1g.5gb
    memory_bytes: int


class Card(msgspec.Struct, frozen=True, kw_only=True):
    """What NVML says that a GPU is. It is kept while NVML is away."""

    uuid: str
    attributes: dict[str, int | str] = {}
    mig: bool = False
    slices: tuple[MigSlice, ...] = ()
    links: dict[str, int] = {}  # Active NVLinks, by the PCI address of the GPU, switch or CPU at the far end.
    links_down: bool = False  # It has NVLinks, and none is active.
    has_fabric: bool = False  # It registers with a fabric manager, and says how that went.
    fabric_problem: str | None = None
    clique: tuple[str, int] | None = None  # The cluster's UUID and the clique's ID.


class Checkup(msgspec.Struct, frozen=True, kw_only=True):
    """What NVML says of a GPU's health. What the card or the driver cannot tell is None."""

    at: float = 0
    error: str | None = None  # Why NVML cannot reach the card.
    recovery_action: int | None = None  # 0: none is needed.
    ecc_errors: int | None = None  # Uncorrected ones since the last reset.
    repair_pending: bool | None = None  # Bad memory is in use until the next reset, or cannot be replaced.
    energy: int | None = None  # Millijoules since the driver set the card up.


class Xid(msgspec.Struct, frozen=True, kw_only=True):
    """A fatal error, and what is needed to see later that the card has been reset."""

    address: str
    code: int
    at: float
    gi: int | None = None  # None: the whole card.
    ci: int | None = None
    energy: int | None = None
    binding: int | None = None  # Changes when the driver lets go of the card and takes it again.


class NvidiaReport(msgspec.Struct, frozen=True, kw_only=True):
    notices: tuple[str, ...] = ()  # Such as why NVML is not loaded.
    labels: dict[str, str] = {}  # The node's NVLink domain.
    imex_major: int | None = None
    driver_root: str | None = None  # The folder on the host that has the NVML library.
    cards: dict[str, Card] = {}  # By PCI address.
    checkups: dict[str, Checkup] = {}  # By PCI address.
    xids: tuple[Xid, ...] = ()  # Those that no evidence has cleared yet.
    cdi_devices: dict[str, str] = {}  # By UUID: its name in a spec that fits the present driver.
    cdi_searched: frozenset[str] | None = None  # The UUIDs whose search has ended. None: nobody searches.
    sliced: frozenset[str] = frozenset()  # The addresses whose MIG instances show in procfs.
