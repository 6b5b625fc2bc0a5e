"""A look inside a store."""

from advisor_fsm.integrations.store import database


def rows(store):
    with store._database.transaction() as connection:
        held = (database.accounts, database.claims, database.entries, database.members)
        return [tuple(row) for table in held for row in connection.execute(table.select())]
