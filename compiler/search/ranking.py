"""The best few choices of a plan's open keys, and why the others lost."""

from dataclasses import dataclass

from distrl.compiler.estimate.annotate import estimate_of
from distrl.compiler.lower.sharing import with_shared_weights
from distrl.compiler.plan.estimates import DeviceMemory, Estimate
from distrl.compiler.plan.plan import Plan
from distrl.compiler.search.auto import OpenKeys, Picks, Search
from distrl.compiler.search.budgets import fill_budgets
from distrl.compiler.search.options import Legal
from distrl.compiler.search.settings import settings_of


@dataclass(frozen=True)
class Choice:
    settings: dict[str, str]  # of the open keys, as `--set` takes them
    estimate: Estimate

    @property
    def fullest(self) -> DeviceMemory:
        return max(self.estimate.devices, key=lambda usage: (usage.fraction, usage.peak.total))

    def loses_on(self, winner: "Choice") -> tuple[str, float]:
        """The cause that takes the most time beyond the winner's, and those seconds."""
        extra: dict[str, float] = {}
        for sign, choice in (1, self), (-1, winner):
            for time in choice.estimate.calls:
                for cause, seconds in time.parts.items():
                    extra[cause] = extra.get(cause, 0.0) + sign * time.share * seconds
        return max(extra.items(), key=lambda item: item[1], default=("nothing", 0.0))


@dataclass(frozen=True)
class Field:
    """What became of one role's legal layouts."""

    role: str
    legal: int
    too_large: int  # beside the other roles' choices, whatever its other open keys are
    faster: Choice | None  # of the faster choices that memory ruled out, the one that came nearest


@dataclass(frozen=True)
class Ranking:
    choices: list[Choice]  # the winner, then those that differ from it in one role's layout
    fields: list[Field]


def rank(draft: Plan, open_keys: OpenKeys, legal: Legal, count: int) -> Ranking:
    search = Search(draft, open_keys, legal)
    picks = search.best()
    rivals = []
    for name, pick in picks.items():
        own = sorted(search.rivals(picks, name, count), key=lambda each: each.seconds)
        others = (each for each in own if each.layout is not pick.layout)
        rivals += [(place, each.seconds - pick.seconds, picks | {name: each}) for place, each in enumerate(others)]
    # Each role's runner-up comes before any role's third, since a cheap role has many layouts that hardly differ.
    rivals.sort(key=lambda rival: rival[:2])
    listed = [picks, *(rival[2] for rival in rivals[: count - 1])]
    choices = [choice_of(search.draft_with(each), open_keys) for each in listed]
    choices.sort(key=lambda each: (each.fullest.fraction > search.fill, round(each.estimate.step_seconds, 9)))
    fields = [_field(search, picks, name, open_keys, choices[0]) for name in picks if open_keys.get(name)]
    return Ranking(choices, fields)


def choice_of(draft: Plan, open_keys: OpenKeys) -> Choice:
    settings = {
        key: value
        for name, role in draft.model_roles.items()
        for key, value in settings_of(name, role).items()
        if key.rpartition(".")[2] in open_keys.get(name, ())
    }
    return Choice(settings, estimate_of(fill_budgets(with_shared_weights(draft))))


def _field(search: Search, picks: Picks, name: str, open_keys: OpenKeys, winner: Choice) -> Field:
    choices = search.choices[name]
    lean = [choices.leanest(role) for role in choices.layouts]
    large = [each for each in lean if not search.fits(picks | {name: each}, search.fill)]
    tried = [*large, *(each for candidates in choices.opened for each in candidates)]
    faster = [each for each in tried if each.seconds < 0.99 * picks[name].seconds]
    nearest = min(faster, key=lambda each: each.peak, default=None)
    # It keeps the budgets that made it fast.
    miss = choice_of(search.plan_with(picks | {name: nearest}), open_keys) if nearest else None
    # Where its role overlaps a slower one, the step gains nothing.
    gains = miss and miss.estimate.step_seconds < 0.995 * winner.estimate.step_seconds
    return Field(name, len(lean), len(large), miss if gains else None)
