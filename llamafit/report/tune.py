"""What `tune` found: measured beside estimated, the winner, and the machine's figures."""

from llamafit.launch.tuned_flags import words_of_choices
from llamafit.measure.tune import TunedRow, Tuning, TurnSpeeds
from llamafit.report.as_json import JsonObject
from llamafit.report.machine import show_measurements
from llamafit.report.page import BAD, GOOD, QUIET, Cell, Page, styled, titles
from llamafit.text import plural
from llamafit.turn import Turn

_WORTH_SAYING = 1.05  # a smaller ratio to stock llama-server is within the noise of one start


def show_tuning(page: Page, tuning: Tuning) -> None:
    rows = [titles("Measured (estimated)", "Prompt t/s", "Reply t/s", "Turn, s", "Runs")]
    rows += [_cells(row, tuning) for row in tuning.rows]
    page.table(rows, "<>")
    page.line()
    page.prose(_what_was_timed(tuning))
    for row in tuning.rows:
        if row.context != tuning.rows[0].context:
            page.prose(f"{row.name} leaves a context of {row.context:,} tokens.")
        if row.slots != tuning.rows[0].slots:
            page.prose(f"{row.name} leaves {plural(row.slots, 'slot')}.")
        if row.failure:
            page.prose(row.failure, label=styled(f"{row.name}: ", BAD))
    if tuning.learnt:
        page.line()
        show_measurements(page, tuning.learnt)
    page.line()
    page.prose(_conclusion(tuning), 0, GOOD if tuning.winner else BAD)
    if comparison := _against_stock(tuning):
        page.prose(comparison, 0)


def _cells(row: TunedRow, tuning: Tuning) -> list[Cell]:
    cells: list[Cell] = [styled(row.name, GOOD if row is tuning.winner else "")]
    for seen, expected in zip(_figures(row.measured), _figures(row.estimated), strict=True):
        cells.append(styled(seen or "-") + styled(f" ({expected})" if expected else "", QUIET))
    if row.failure:
        return [*cells, styled("failed", BAD)]
    if not row.is_steady:
        return [*cells, styled("unsteady", BAD)]
    return [*cells, str(row.runs) if row.runs else styled("not run", QUIET)]


def _figures(speeds: TurnSpeeds | None) -> list[str]:
    if not speeds:
        return ["", "", ""]
    return [_number(value) if value else "" for value in speeds]


def _number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _describe(turn: Turn) -> str:
    depth = f" after {turn.depth:,} earlier ones" if turn.depth else ""
    return f"a prompt of {turn.prompt:,} tokens and a reply of {turn.reply:,}{depth}"


def _what_was_timed(tuning: Tuning) -> str:
    text = f"The turn is {_describe(tuning.turn)}."
    if not tuning.timed_turn or tuning.timed_turn == tuning.turn:
        return text
    return (
        f"{text} To stay within --minutes, the speeds are from {_describe(tuning.timed_turn)}, "
        "and the seconds are scaled from that to the whole turn by the estimate."
    )


def _conclusion(tuning: Tuning) -> str:
    own, winner = tuning.rows[1], tuning.winner
    if not (winner and winner.measured and own.measured):
        if own.failure:
            return "The plan failed, so nothing was compared. `llamafit check` may tell more."
        return "No turn was finished, so nothing was measured. Give it more --minutes."
    alternatives = tuning.rows[2:]
    if not alternatives:
        return "llamafit has no other plan to try here, so only its own was timed."
    if not any(row.measured for row in alternatives):
        more_time = "" if all(row.failure for row in alternatives) else " Give it more --minutes."
        return f"No other plan was timed, so none is known to be faster or slower.{more_time}"
    if winner is own:
        return "Nothing that was timed is clearly faster than llamafit's plan, so it stays."
    ratio = own.measured.turn_seconds / winner.measured.turn_seconds
    kept = (
        " It is kept for this model, build and hardware." if tuning.saved else " It is not saved."
    )
    return f"{winner.name} makes the turn {ratio:.2f} times as fast.{kept}"


def _against_stock(tuning: Tuning) -> str:
    stock, best = tuning.rows[0].measured, tuning.winner and tuning.winner.measured
    if not stock or not best or not (tuning.rows[0].is_steady and tuning.rows[1].is_steady):
        return ""
    ratio = stock.turn_seconds / best.turn_seconds
    if ratio >= _WORTH_SAYING:
        return f"That is {ratio:.2f} times as fast as stock llama-server."
    if 1 / ratio >= _WORTH_SAYING:
        return f"Stock llama-server was {1 / ratio:.2f} times as fast, in its one start."
    return "Stock llama-server is about as fast."


def tuning_object(tuning: Tuning) -> JsonObject:
    def turn_object(turn: Turn | None) -> JsonObject | None:
        return {"prompt": turn.prompt, "reply": turn.reply, "depth": turn.depth} if turn else None

    def speed_object(timing: TurnSpeeds | None) -> JsonObject | None:
        if not timing:
            return None
        return {
            "prompt_tps": round(timing.prompt_tps, 2),
            "generation_tps": round(timing.generation_tps, 2),
            "turn_seconds": round(timing.turn_seconds, 4),
        }

    return {
        "turn": turn_object(tuning.turn),
        "timed_turn": turn_object(tuning.timed_turn),
        "candidates": [
            {
                "name": row.name,
                "flags": words_of_choices(row.choices),
                "context": row.context,
                "measured": speed_object(row.measured),
                "estimated": speed_object(row.estimated),
                "runs": row.runs,
                "steady": row.is_steady,
                "failure": row.failure,
                "winner": row is tuning.winner,
            }
            for row in tuning.rows
        ],
        "learnt": [measurement._asdict() for measurement in tuning.learnt],
        "saved": tuning.saved,
    }
