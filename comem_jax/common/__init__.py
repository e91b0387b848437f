"""The small things that every package uses: errors, records, seeds and safe output."""
