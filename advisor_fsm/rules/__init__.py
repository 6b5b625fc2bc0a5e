"""The API's rules, and `check`, `repair` and `trim`, which work on any request."""
