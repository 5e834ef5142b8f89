"""What `distrl inspect` prints."""

import io
import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from distrl.cli.inspect_text import LEGEND, listed, marked, plain, quoted, visible
from distrl.compiler.plan.wording import counted
from distrl.runtime.redaction import redacted

if TYPE_CHECKING:
    from distrl.runtime.data.loading import Fate
    from distrl.runtime.inspection.gold import Gold
    from distrl.runtime.inspection.scoring import Scored
    from distrl.runtime.inspection.survey import Seen, Survey

_END_TOKENS = 200  # at each end of a long row that was not asked for
_VALUE_CHARACTERS = 200
_EXAMPLES = 3
_PROGRESS_ROWS = 2000


class InspectView:
    def __init__(self, tokens: bool) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
        self._out, self._err = Console(soft_wrap=True), Console(stderr=True, soft_wrap=True)
        self._tokens = tokens
        self.failed = self._begun = False

    def heading(self, survey: "Survey") -> None:
        data = survey.data
        files = _short(survey.paths[0]) if len(survey.paths) == 1 else f"{len(survey.paths)} files"
        self._begin(f"data `{survey.name}`: {data.kind}, {counted(len(survey.rows), 'row')} in {files}", "bold")
        if data.stays_on:
            self._say(f"These rows stay on `{data.stays_on}`: keep this output there too", "yellow")
        for note in survey.notes:
            self._say(note)
        if survey.fitter:
            self._say(f"Tokenizer of {survey.fitter.tokenizer.name}. {LEGEND}", "dim")
        else:
            self._say("No model reads it, so workers get its rows as they are", "dim")

    def note(self, text: str) -> None:
        self._begin(text)

    def progress(self, done: int, rows: int) -> None:
        if rows >= _PROGRESS_ROWS and sys.stderr.isatty() and (done % 500 == 0 or done == rows):
            line = f"encoding row {done:,} of {rows:,}"
            print(" " * len(line) if done == rows else line, end="\r", file=sys.stderr, flush=True)

    def row(self, survey: "Survey", seen: "Seen", whole: bool) -> None:
        from distrl.runtime.inspection.tokens import tokens_of

        fate, facts = seen.finding, []
        if isinstance(fate, str):
            facts.append("a run refuses it")
        elif fate and survey.fitter and fate.unused:
            verdict = "it stops the run" if survey.fitter.stops_run(fate) else "dropped"
            facts.append(f"{verdict}, as a row {survey.fitter.why(fate.unused)}")
        elif seen.id is None:
            facts.append("its id needs --all")
        if fate and not isinstance(fate, str) and fate.cut:
            facts.append(f"cut from {fate.size} tokens by {survey.data.overlong}")
        place = _short(seen.row.origin) + ("" if seen.id is None else f" (id {seen.id})")
        self._say(f"\n{place}{': ' if facts else ''}{'; '.join(facts)}", "bold")
        for label, side in zip(("chosen: ", "rejected: ") if seen.sides[1:] else ("",), seen.sides, strict=False):
            assert survey.fitter is not None
            trained = f", {side.targets.sum():,} trained" if survey.data.kind != "prompts" else ""
            self._say(f"  {label}{'' if side.whole else 'the first '}{len(side.tokens):,} tokens{trained}")
            tokens = tokens_of(side, survey.fitter.tokenizer)
            if self._tokens:
                self._out.print(quoted(listed(tokens)))
            elif whole or len(tokens) <= 3 * _END_TOKENS:
                self._out.print(quoted(marked(tokens)))
            else:
                self._out.print(quoted(marked(tokens[:_END_TOKENS])))
                self._say(f"  … {len(tokens) - 2 * _END_TOKENS:,} more tokens, which --row shows", "dim")
                self._out.print(quoted(marked(tokens[-_END_TOKENS:])))
        fed = seen.row.form if seen.sides else ()
        self._fields({name: value for name, value in seen.row.record.items() if name not in fed}, whole)

    def statistics(self, survey: "Survey", sample: Sequence[int]) -> None:
        if survey.fitter is None:
            return
        every, data, fates = len(sample) == len(survey.rows), survey.data, survey.fates(sample)
        if every:
            self._say(f"\nAll {counted(len(sample), 'row')}", "bold")
        else:
            self._say(f"\nA seeded sample of {len(sample):,} of the {counted(len(survey.rows), 'row')}", "bold")
            self._say("  The others may be longer, dropped, or stop a run: --all encodes every row", "dim")
        kept = [fate for fate in fates.values() if not fate.unused]
        if fates:
            longest = max(fates, key=lambda index: fates[index].tokens)
            what = "tokens of the longer side" if data.kind == "pairs" else "tokens"
            spread = _spread([fate.tokens for fate in fates.values()], fates[longest])
            self._say(f"  {what}, before cuts and drops: {spread}; `max_tokens` is {data.max_tokens}")
            self._say(f"  longest: {_short(survey.rows[longest].origin)}")
        if kept and data.kind != "prompts":
            both = ", both sides together" if data.kind == "pairs" else ""
            self._say(f"  trained tokens of kept rows{both}: {_spread([fate.trained for fate in kept])}")
        groups: dict[str, list[int]] = {}
        for index in sample:
            if (fate := fates.get(index)) is None:
                groups.setdefault("refused", []).append(index)
            elif fate.unused:
                verdict = "dropped" if survey.is_dropped(index) else "refused"
                groups.setdefault(f"{verdict}, as rows {survey.fitter.why(fate.unused)}", []).append(index)
            elif fate.cut:
                groups.setdefault(f"kept, but cut to {data.max_tokens} tokens", []).append(index)
        of = f"of {len(sample):,}{'' if every else ' sampled'}"
        self._say(f"  kept: {len(kept):,} {of}")
        for what, indices in sorted(groups.items()):
            self._say(f"  {what}: {len(indices):,} {of} ({len(indices) / len(sample):.1%})", "yellow")
            for index in indices[:_EXAMPLES]:
                size = f": {fates[index].size} tokens" if index in fates else ""
                self._say(f"    {_short(survey.rows[index].origin)}{size}")

    def try_rewards(self, roles: Sequence[str]) -> None:
        if roles:
            self._say(f"\nTo try {', '.join(f'`{role}`' for role in roles)}, add --gold or --completion TEXT", "dim")

    def needs_weights(self, role: str, alone: bool) -> None:
        message = f"`{role}` is a reward model, which needs its weights, so only a run can score with it"
        (self.error if alone else self.warn)(message)

    def reward(self, role: str) -> None:
        self._say(f"\nreward `{role}`", "bold")

    def scored(self, survey: "Survey", scored: "Scored") -> None:
        value = "unscored" if scored.value is None else f"{scored.value:g}"
        self._say(f"  {value} for {_short(survey.rows[scored.index].origin)}", "bold")
        self._out.print(quoted(Text(visible(scored.completion))))
        if scored.completion != scored.given:
            self._say("  That is not quite the text given: a reward gets decoded tokens, less special ones", "yellow")
        metrics = {f"{name} (of the whole call)": fmean(values) for name, values in scored.metrics.items() if values}
        self._fields(scored.parts | metrics | scored.extras, whole=True)

    def gold(
        self,
        survey: "Survey",
        role: str,
        gold: "Gold",
        column: str,
        scores: Sequence["Scored"],
        rows: int,
        sample: Sequence[int] | None,
    ) -> None:
        """`sample` is None for rows that the user picked."""
        values = [each.value for each in scores if each.value is not None]
        short = [each for each in scores if each.value is not None and not each.reaches(gold.full)]
        among = "the picked rows" if sample is None else "all kept rows"
        if sample is not None and len(sample) < len(survey.rows):
            among = "the sample's kept rows"
        names = " or ".join(f"`{name}`" for name in column.split("|"))
        self._say(f"  Gold answers from {names}, of {among}:")
        self._say(f"  {len(values) - len(short):,} of {len(scores):,} get the full reward of {gold.full:g}")
        if values:
            common = Counter(f"{value:g}" for value in values).most_common()
            counts = ", ".join(f"{value} for {count:,}" for value, count in common) if len(common) <= 5 else ""
            self._say(f"  rewards: {counts or _spread(values)}")
        for name in dict.fromkeys(name for each in scores for name in each.parts):
            self._say(f"  mean {name}: {fmean(each.parts[name] for each in scores if name in each.parts):g}")
        for count, what in ((len(scores) - len(values), "left unscored"), (rows - len(scores), "with no gold answer")):
            if count:
                self._say(f"  {counted(count, 'row')} {what}", "yellow")
        for each in scores if sample is None else short[:_EXAMPLES] or scores[:1]:
            self.scored(survey, each)
        if not values:
            self.error(f"reward `{role}` scored no gold answer")
        elif short:
            advice = ""
            if len(short) == len(values) and gold.format == "{gold}":
                advice = ". If it looks for a form, give one such as --gold-format '#### {gold}'"
            self.error(
                f"reward `{role}` gives {len(short):,} of {len(values):,} gold answers less than {gold.full:g}{advice}"
            )

    def warn(self, message: str) -> None:
        self._err.print(Text.assemble(("warning: ", "bold yellow"), plain(message)))

    def error(self, message: str, stops_run: bool = False) -> None:
        self.failed = True
        self._err.print(Text.assemble(("a run would stop: " if stops_run else "error: ", "bold red"), plain(message)))

    def _fields(self, fields: Mapping[str, Any], whole: bool) -> None:
        """As JSON, which tells "7" from 7."""
        for name, value in fields.items():
            text = redacted(json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))
            cut = not whole and len(text) > _VALUE_CHARACTERS
            self._say(f"  {name} = {text[:_VALUE_CHARACTERS] + '…' if cut else text}".replace("\n", "↵"))

    def _begin(self, text: str, style: str = "") -> None:
        self._say("\n" * self._begun + text, style)
        self._begun = True

    def _say(self, text: str, style: str = "") -> None:
        self._out.print(Text(plain(text), style))


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _spread(values: Sequence[float], longest: "Fate | None" = None) -> str:
    ordered = sorted(values)
    shares = {"min": 0, "median": 50, "p90": 90, "p99": 99}
    ranks = (f"{name} {ordered[max(0, -(-len(ordered) * share // 100) - 1)]:.7g}" for name, share in shares.items())
    return f"{', '.join(ranks)}, max {longest.size if longest else format(ordered[-1], '.7g')}"
