"""The calling side of the compiler: sources, the cache, and the compiler's process."""
