"""Bringing a stored ledger or budget up to date, for the formats that hold one."""

from decimal import Decimal

from ..wire.blocks import Block


def ledger_with_totals(ledger: Block) -> Block:
    """Add the totals. What the advisor alone would have cost is not known of earlier spend."""
    rows = [*ledger["executors"].values(), *ledger["advisors"].values()]
    total = sum(Decimal(row["cost"] or 0) for row in rows) + Decimal(ledger["assumed_cost"])
    alone = None if rows else "0"
    return ledger | {
        "budgeted_total": str(total),
        "unreported_cost": "0",
        "advisor_only_cost": alone,
    }


def budget_with_a_total(holder: Block) -> Block:
    return holder | {"budget": holder["budget"] and {"max_total_cost": None, **holder["budget"]}}
