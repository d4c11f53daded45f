"""The sentence for each hint: what holds a plan back on this machine, and how to change that."""

from collections.abc import Callable, Sequence

from llamafit.advice import Warn
from llamafit.hardware.machine import OtherServer, place_name
from llamafit.hardware.programs import Program
from llamafit.launch.busy_cards import BusyCard
from llamafit.planner.plan import Plan, Pool
from llamafit.report.differences import gains
from llamafit.text import and_list
from llamafit.units import GIB, format_size


def _guessed_gpu_kind(names: str, integrated: bool) -> str:
    kind = "shares RAM" if integrated else "has memory of its own"
    option = "--discrete" if integrated else "--integrated"
    return f"This rests on a guess: that {names} {kind}. If not, add {option} {names}."


def _server_in_the_way(server: OtherServer, shortfalls: Sequence[Pool]) -> str:
    """Names a smaller limit if one pool is short, and the server has more than that of it."""
    advice = "Stop it, or restart it with a shorter context or a budget (--vram, --ram)."
    if len(shortfalls) == 1:
        (pool,) = shortfalls
        left_bytes = server.claimed_bytes.get(pool.name, 0) - pool.short_bytes
        if left_bytes >= GIB:
            option = "--vram" if pool.device else "--ram"
            advice = (
                f"Stop it, or restart it with {format_size(pool.short_bytes)} less of "
                f"{place_name(pool.name)}, as with {option} {left_bytes // GIB}G."
            )
    return f"{_memory_of(server)} {advice}"


def _servers_in_the_way(servers: Sequence[OtherServer]) -> str:
    return " ".join([*map(_memory_of, servers), "Stopping them would make room."])


def _memory_of(server: OtherServer) -> str:
    who = f"PID {server.pid} ({server.summary})" if server.pid else "Another server"
    sizes = [f"{format_size(n)} of {place_name(at)}" for at, n in server.claimed_bytes.items()]
    return f"{who} is in the way, with {' and '.join(sizes)}."


def _busy_cards(cards: Sequence[BusyCard], plan: Plan, better: Plan) -> str:
    if not plan.fits:
        return f"{_closing(cards)} let the model fit."
    return f"{_closing(cards)} give: {', '.join(gains(plan, better))}."


def _busy_cards_limit_size(cards: Sequence[BusyCard], billions: int) -> str:
    return f"{_closing(cards)} make room for a dense model of {billions}B."


def _busy_cards_limit_router(cards: Sequence[BusyCard]) -> str:
    return f"{_closing(cards)} make that much more room for the models' weights."


def _closing(cards: Sequence[BusyCard]) -> str:
    """Who holds each card, and the start of a sentence on what closing them would do."""
    sentences = []
    for card in cards:
        who = and_list(map(_program, card.programs)) or "other programs"
        about = "" if card.programs else "About "
        sentences.append(f"{about}{format_size(card.size_bytes)} of {card.name} is held by {who}.")
    is_one = len({program.pids for card in cards for program in card.programs}) == 1
    return " ".join([*sentences, f"Closing {'it' if is_one else 'them'} would"])


def _program(program: Program) -> str:
    count = len(program.pids)
    which = f"PID {program.pids[0]}" if count == 1 else f"{count} processes"
    return f"{program.name} ({which})" if program.name else which


# Templates and functions, as in `warnings.SENTENCES`.
HINTS: dict[Warn, str | Callable[..., str]] = {
    Warn.GUESSED_GPU_KIND: _guessed_gpu_kind,
    Warn.GUESSED_CARVE_OUT: (
        "This rests on a guess: that the firmware has set {size_bytes} aside for {name}. "
        "If it has not, give its limit with --vram."
    ),
    Warn.SERVER_IN_THE_WAY: _server_in_the_way,
    Warn.SERVERS_IN_THE_WAY: _servers_in_the_way,
    Warn.BUSY_CARDS: _busy_cards,
    Warn.BUSY_CARDS_LIMIT_SIZE: _busy_cards_limit_size,
    Warn.BUSY_CARDS_LIMIT_ROUTER: _busy_cards_limit_router,
    Warn.COMMIT_LIMIT: (
        "Windows' commit limit leaves {size_bytes} for VRAM and RAM together, and that bounds "
        "this plan. Enlarge the page file, or let Windows manage it."
    ),
    Warn.METAL_LIMIT: (
        "Metal's limit of {limit_bytes} is what keeps the model from the GPU. To raise it until "
        "the next restart, run: sudo sysctl iogpu.wired_limit_mb={needed_mib}"
    ),
}
