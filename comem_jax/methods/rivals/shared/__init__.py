"""The parts that several rivals are built from."""
