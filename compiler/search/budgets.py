"""The default `micro_tokens` and `cache_tokens`: the fastest that fit."""

from distrl.compiler.plan.plan import Plan
from distrl.compiler.search.auto import Search


def fill_budgets(plan: Plan) -> Plan:
    """Fills in roles that have neither `micro_batch` nor `micro_tokens`, and a `cache_tokens` of 0."""
    search = Search(plan, {})
    return search.plan_with(search.best())
