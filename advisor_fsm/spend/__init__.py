"""Prices, the ledger, budgets and scopes."""

from .accounts import LOCK, Account, Accounts, Claim, HasAccount, StoreBackend
from .budget import Budget, Estimate
from .ledger import Ledger, Usage
