"""The answer that a plan's screen opens with: what runs, how long, how fast, and where."""

from llamafit.launch.wording import context_and_speed, context_in_full, title, where
from llamafit.planner.plan import Plan
from llamafit.report.page import HEADING, Page
from llamafit.units import format_duration, format_rate


def show_headline(page: Page, plan: Plan) -> None:
    name = title(plan.inputs.model)
    if plan.is_refused:
        page.prose(f"{name}: {context_in_full(plan)} tokens of context", 0, HEADING)
        return
    page.prose(f"{name}: {context_and_speed(plan)}", 0, HEADING)
    if plan.config.generates:
        page.prose(f"{where(plan).sentence} {_later_speeds(plan)}", 0)
        page.prose(_requests_at_once(plan), 0)
    else:
        page.prose(where(plan).sentence, 0)


def _later_speeds(plan: Plan) -> str:
    reply_rate = format_rate(plan.full_speed.generation_tps)
    prompt_rate = format_rate(plan.empty_speed.prompt_tps)
    return (
        f"With the context full, replies run at {reply_rate} tokens/s. Prompts are read at "
        f"{prompt_rate} tokens/s at first, and a full context takes "
        f"{format_duration(plan.fill_seconds)}."
    )


def _requests_at_once(plan: Plan) -> str:
    cache, tokens = plan.config.cache, plan.conversation_tokens
    if cache.slots == 1:
        return f"One request runs at a time, of up to {tokens:,} tokens, and others wait."
    start = f"{cache.slots} requests run at once"
    has_room_for_all = not cache.unified or cache.slots * tokens <= cache.cells
    if has_room_for_all or not plan.config.model.has_kv:
        return f"{start}, of up to {tokens:,} tokens each."
    return f"{start}, and all of them fail if together they pass {cache.cells:,} tokens."
