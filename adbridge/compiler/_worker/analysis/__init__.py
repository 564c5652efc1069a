"""What passes ask about a function, without changing it."""
