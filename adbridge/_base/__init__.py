"""Errors, specs, memory and containers. It imports nothing else of adbridge."""
