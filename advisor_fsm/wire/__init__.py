"""What the API's JSON means. It stays plain data, under the names defined here."""

from collections.abc import Mapping
from typing import Any

Block = dict[str, Any]
Message = dict[str, Any]
Request = dict[str, Any]
Params = Mapping[str, Any]
At = tuple[int, int]
"""The index of a message, and of a block in it."""
