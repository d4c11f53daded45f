"""Short phrases about a plan and its launch, which several screens and the JSON share."""

from collections.abc import Sequence

from llamafit.hardware.chips import short_name
from llamafit.llamacpp.address import Address, reachable_host
from llamafit.llamacpp.backends import HOST
from llamafit.planner.plan import Plan, Pool
from llamafit.text import and_list
from llamafit.units import format_rate, format_size, format_tokens

LABELS = {
    "weights": "Weights",
    "kv": "KV cache",
    "recurrent": "Recurrent state",
    "compute": "Compute",
    "output": "Output",
    "projector": "Projector",
    "expert_cache": "Expert cache",
    "lora": "Adapters",
    "draft": "Draft",
    "scratch": "scratch",
    "driver": "driver",
    "process": "process",
    "checkpoints": "checkpoints",
    "prompt_cache": "prompt cache",
}


def pool_title(pool: Pool) -> str:
    if pool.device:
        return f"{pool.name} {short_name(pool.device.description)[:16]}".strip()
    sharing = dict.fromkeys(item.place for item in pool.items if item.place != HOST)
    return " + ".join(["RAM", *sharing])


def tokens_per_second(plan: Plan) -> float | None:
    is_known = not plan.is_refused and plan.speed.is_absolute and plan.config.generates
    return round(plan.speed.generation_tps, 1) if is_known else None


def speed(plan: Plan, best_turn_seconds: float, absolute: bool) -> str:
    """Tokens a second, or a share of the best one shown if a device's bandwidth is not known."""
    if not absolute:
        return f"{best_turn_seconds / plan.speed.turn_seconds:.0%}"
    return f"{reply_rates(plan) or prompt_rates(plan)} t/s"


def prompt_rates(plan: Plan) -> str:
    """Tokens a second in an empty context and in a full one. An embedder has only one rate."""
    if not plan.config.generates:
        return format_rate(plan.speed.prompt_tps)
    return f"{format_rate(plan.empty_speed.prompt_tps)}→{format_rate(plan.full_speed.prompt_tps)}"


def reply_rates(plan: Plan) -> str:
    if not plan.config.generates:
        return ""
    empty, full = plan.empty_speed.generation_tps, plan.full_speed.generation_tps
    return f"{format_rate(empty)}→{format_rate(full)}"


def speed_legend(absolute: bool) -> str:
    return (
        "speeds are estimates, empty→full context"
        if absolute
        else "%: estimated speed against the best"
    )


def context_label(context: int, streams: int) -> str:
    """Where each slot has a context of its own, that one is what a conversation can use."""
    if streams == 1:
        return format_tokens(context)
    return f"{streams} × {format_tokens(context // streams)}"


def planned_size(plan: Plan, kind: str) -> str:
    return format_size(sum(pool.bytes_of(kind) for pool in plan.pools))


def changes_text(changes: Sequence[str]) -> str:
    return f"Since the start before: {and_list(changes)}."


def starting_text(address: Address) -> str:
    """The last line before the server's own log."""
    sockets = [host for host in address.hosts if host.endswith(".sock")]
    hosts = [host for host in address.hosts if host not in sockets]
    if hosts and not address.port:
        return "Starting llama-server on a free port, which its log names"
    urls = [address.url(reachable_host(host)) for host in hosts]
    if any(reachable_host(host) != host for host in hosts):
        urls.append("this machine's other addresses")
    api = f"{address.prefix}/v1"
    return f"Starting llama-server on {and_list([*sockets, *urls])} (OpenAI API at {api})"
