"""Prices, the ledger, budgets and scopes."""
