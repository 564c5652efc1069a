"""What an adapter provides, how one is found, and conversion between frameworks."""
