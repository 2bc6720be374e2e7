"""The parts that need torch."""
