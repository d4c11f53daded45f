"""What llamafit tells the user about a plan: warnings, offers, suggestions and reasons.

Advice holds facts and no words. `report/` has the sentence for each kind.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from llamafit.llamacpp.settings import Changes


class Advice:
    """`facts` are what its sentence needs.

    To follow an offer or a suggestion, the user makes the `changes` to llama-server's settings,
    and gives llamafit the `options`, each a name and its text."""

    def __init__(
        self,
        kind: "Warn | Offer | Suggest | Reason",
        *,
        changes: Changes | None = None,
        options: Sequence[tuple[str, str]] = (),
        **facts: Any,
    ) -> None:
        self.kind, self.facts = kind, facts
        self.changes, self.options = changes or {}, options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Advice) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<Advice {self.kind}>"


class Warn(Enum):
    """What the user should know before relying on a plan. Worded in `report/warnings.py`."""

    # The command line
    DECIMAL_COMMA = auto()
    EXTRA_VALUES = auto()
    UNLISTED_FLAG = auto()
    READ_AS = auto()
    VARIABLE_IS_OFF = auto()
    FLAGS_TRANSLATED = auto()
    FLAGS_SUPERSEDED = auto()
    SERVER_IGNORED = auto()
    MODELFILE_IGNORED = auto()
    UNUSED_PROJECTOR = auto()
    FORCED = auto()
    NO_PLAN = auto()
    LIMITS_NEED_A_PLAN = auto()
    FLAGS_LEFT_OUT = auto()
    UNSET_VARIABLES = auto()
    SET_VARIABLE = auto()
    SET_TOKEN = auto()

    # The user's settings
    MIXED_CACHE_TYPES = auto()
    VULKAN_ATTENTION_LIMIT = auto()
    QUANTIZED_CACHE_QUALITY = auto()
    PAST_TRAINED_CONTEXT = auto()
    SHORT_SLOTS = auto()
    UBATCH_ABOVE_BATCH = auto()
    INPUT_ABOVE_UBATCH = auto()
    THREAD_FOR_EVERY_CPU = auto()
    TOO_MANY_THREADS = auto()
    MLOCK_LIMIT = auto()
    CACHE_RAM_TOO_LARGE = auto()
    TOO_MANY_CHECKPOINTS = auto()
    CACHE_RAM_TOO_SMALL = auto()
    CHECKPOINTS_CROWD_PROMPT_CACHE = auto()
    TOO_FEW_CHECKPOINTS = auto()
    DRAFT_LOSES_LOGPROBS = auto()
    NO_MARGIN = auto()
    MAY_FAIL_LATER = auto()
    WOULD_FAIL_LATER = auto()

    # The machine
    NO_SERVER = auto()
    CPU_ONLY_BUILD = auto()
    RESERVED_BY_OTHERS = auto()
    SLOW_IGPU = auto()
    GPU_LEFT_OUT = auto()
    CARDS_HIDDEN = auto()
    LOG_OPENS_FULL_CARD = auto()
    LIMIT_ABOVE_FREE = auto()
    EXPERTS_ON_DISK = auto()
    NO_RAM_FOR_CONVERSATION = auto()
    NO_RAM_FOR_CHECKPOINTS = auto()
    NUMA = auto()

    # Hints: what, other than the hardware, keeps the model off the GPU
    GUESSED_GPU_KIND = auto()
    GUESSED_CARVE_OUT = auto()
    SERVER_IN_THE_WAY = auto()
    SERVERS_IN_THE_WAY = auto()
    BUSY_CARDS = auto()
    BUSY_CARDS_LIMIT_SIZE = auto()
    BUSY_CARDS_LIMIT_ROUTER = auto()
    COMMIT_LIMIT = auto()
    METAL_LIMIT = auto()

    # The probe
    UNCONFIRMED = auto()  # joins some of the following
    BUILD_CANNOT_PROBE = auto()
    NOT_DOWNLOADED = auto()
    PROBE_FAILED = auto()
    PROBE_REFUSED = auto()
    PROBES_DID_NOT_SETTLE = auto()
    UNKNOWN_ARCHITECTURE = auto()
    WIDER_MARGIN = auto()
    GPU_TOO_FULL_TO_PROBE = auto()
    MISPLACED_WEIGHTS = auto()

    # The hub
    ONLY_CACHED_FILES = auto()
    QUANT_LEFT_OUT = auto()

    # Several models
    FOR_SOME_MODELS = auto()  # another warning, with the names of the models that it is about
    FORCED_MODELS = auto()
    MODEL_WITHOUT_PLAN = auto()
    FITS_ONLY_ALONE = auto()
    NESTED_MODELS_LEFT_OUT = auto()
    MODELS_EVICT_EACH_OTHER = auto()
    SLOWED_BY_MODELS_MAX = auto()
    MEMORY_MARGIN_TOO_SMALL = auto()
    CACHED_WITHOUT_PLAN = auto()
    CONFIG_LEAVES_OUT = auto()
    RENAMED_IN_PRESET = auto()
    RENAMED_IN_LLAMA_SWAP = auto()

    # `check` and `tune`
    REQUEST_REFUSED = auto()
    BUSY_MACHINE = auto()
    SINGLE_RUN = auto()
    UNSTEADY_RUNS = auto()
    PAGING_HIDES_SPEEDS = auto()
    DRAFT_HIDES_SPEEDS = auto()
    IMPOSSIBLE_SPEEDS = auto()
    MODEL_TOO_SMALL = auto()
    TUNED_FLAGS_DO_NOT_FIT = auto()
    TUNED_FOR_ANOTHER_TURN = auto()

    # The profile
    PROFILE_CORRUPT = auto()
    PROFILE_NEWER = auto()
    PROFILE_UNREADABLE = auto()
    PROFILE_REPLACED = auto()
    NOT_SAVED_NO_HOME = auto()
    NOT_SAVED_NEWER = auto()
    NOT_SAVED_UNWRITABLE = auto()


class Offer(Enum):
    """A change that may be faster, and that llamafit does not make unasked.

    Its facts are the `plan` with the change, the `gain`, and any `draft` file that it adds.
    Worded in `report/offers.py`."""

    MTP = auto()
    DRAFT_FILE = auto()
    TENSOR_SPLIT = auto()
    TENSOR_SPLIT_AND_MTP = auto()
    EXPERT_CACHE = auto()
    NO_DRAFT = auto()


class Suggest(Enum):
    """A change with which the model would fit.

    Its fact is the `plan` with the change. Worded in `report/offers.py`."""

    SHORTER_CONTEXT = auto()
    SHORTER_USER_CONTEXT = auto()
    FEWER_USERS = auto()
    Q4_CACHE = auto()
    MORE_RAM = auto()
    LARGER_MACHINE = auto()
    ALLOW_CPU = auto()
    AUTO_LAYERS = auto()
    AUTO_SPLIT = auto()
    ALL_DEVICES = auto()
    AUTO_OVERRIDES = auto()
    AUTO_RAM_CACHES = auto()
    AUTO_SLOTS = auto()
    AUTO_CACHE_TYPE = auto()
    FLASH_ATTENTION = auto()
    SMALLER_UBATCH = auto()
    SLIDING_WINDOW_ONLY = auto()
    NO_MINIMUM_CONTEXT = auto()
    NO_DRAFT = auto()
    AUTO_EVERYTHING = auto()


class Reason(Enum):
    """Why llamafit gave a setting its value. Worded in `report/reasons.py`.

    Where the plan gave something up, the fact `rejected` is the value that lost."""

    BEST = auto()  # nothing better exists, or it is the server's default and fits
    SCORE = auto()  # the fact `search` finds the best plan with the rejected value, which is worse
    FOLLOWS_USER = auto()  # another setting of the user's leaves no choice
    REQUIRED = auto()  # the server would not keep to the plan without it
    UNSUPPORTED = auto()  # the model, the build or the device cannot use the rejected value
    NO_GPU = auto()
    NO_ROOM = auto()  # the rejected value does not fit
    SLOWER = auto()
    LEAVES_ROOM = auto()  # the rejected value fits, but leaves too little for other programs
    UNUSED = auto()  # this server would make no use of more
    TUNED = auto()  # `llamafit tune` timed it on this machine, and it won
